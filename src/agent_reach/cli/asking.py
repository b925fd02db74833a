"""Asks the person at the terminal to approve a call."""

import getpass
import json
import sys

import typer

from agent_reach.catalog.outcome import Outcome
from agent_reach.cli.output import say
from agent_reach.reach import Reach


def can_ask() -> bool:
    """Piped input is not a person, and must not approve anything by chance."""
    return sys.stdin.isatty()


def decide(reach: Reach, waiting: Outcome) -> Outcome:
    assert waiting.id is not None
    arguments = json.dumps(waiting.arguments, ensure_ascii=False, indent=2)
    say(f"{waiting.name} needs your approval to run with:\n{arguments}", "yellow", aside=True)
    answer = ""
    while answer not in ("y", "yes", "n", "no", "a", "always"):
        answer = typer.prompt("Run it? (y)es, (n)o, (a)lways for this tool", "n", err=True).strip().lower()
    if not answer.startswith("n"):
        return reach.approve(waiting.id, by=getpass.getuser(), always=answer.startswith("a"))
    return reach.deny(waiting.id, by=getpass.getuser())
