"""Starts workers, and reads what the tools of fleet_tools.py have noted."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.gateways import REACH

TOOLS = Path(__file__).with_name("fleet_tools.py")


class Note(NamedTuple):
    what: str
    tool: str
    n: int
    pid: int
    at: float


def notes(what):
    lines = Path("notes").read_text().split("\n")[:-1] if Path("notes").exists() else []
    found = [Note(kind, tool, int(n), int(pid), float(at)) for kind, tool, n, pid, at in map(str.split, lines)]
    return [note for note in found if note.what == what]


@contextmanager
def worker(state, *options, tools=TOOLS):
    command = [*REACH, "worker", "--tools", tools, "--state", state, *options]
    with open("workers.log", "a") as log:
        process = subprocess.Popen(command, env=os.environ | {"REACH_WORKER_TIMEOUT": "2"}, stderr=log)
    with process:
        try:
            yield process
        finally:
            process.kill()
