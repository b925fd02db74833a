"""The options that commands share, and the `Reach` that they describe."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from agent_reach.agent.agent import Agent
from agent_reach.catalog.context import Context
from agent_reach.cli.waiting import wait_for_jobs
from agent_reach.config import ReachConfig, find_config_file, read_config_file
from agent_reach.errors import ConfigError
from agent_reach.reach import Reach

ToolFiles = Annotated[
    list[Path] | None,
    typer.Option("--tools", "-t", help="A file of tools; repeatable. Otherwise, those in reach.toml."),
]
TopK = Annotated[int | None, typer.Option("--top-k", help="The most tools to route.")]
Budget = Annotated[int | None, typer.Option("--budget", help="The most tokens for tool definitions.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ModelName = Annotated[str | None, typer.Option("--model", help="The model's name.")]
BaseUrl = Annotated[str | None, typer.Option("--base-url", help="The address of the model's server.")]
User = Annotated[str | None, typer.Option("--user", help="Act for this user.")]
Scopes = Annotated[list[str] | None, typer.Option("--scope", help="A scope that the user holds; repeatable.")]
StateFile = Annotated[str | None, typer.Option("--state", help="The state's file. Otherwise, .reach/state.db.")]


def context_of(user: str | None, scopes: list[str] | None) -> Context:
    return Context(user, scopes or ())


def tool_files(given: list[Path] | None) -> list[Path]:
    files = given or [Path(path) for path in read_config_file().get("tools", ())]
    if not files:
        raise ConfigError('There are no tools. Pass --tools FILE, or put tools = ["FILE"] in reach.toml.')
    return files


def settings(files: list[Path], **given: Any) -> ReachConfig:
    """Unless told otherwise, all commands meet in one state: beside reach.toml, else beside the first tools file."""
    given = {name: value for name, value in given.items() if value is not None}
    config = ReachConfig(**given)
    if config.state is not None:
        return config
    beside = find_config_file() or files[0].expanduser().resolve()
    return ReachConfig(**given, state=str(beside.parent / ".reach" / "state.db"))


@contextmanager
def working(given: list[Path] | None, *, needs_tools: bool = True, **overrides: Any) -> Iterator[Agent]:
    """Without `needs_tools`, the files only say where the state is, and are not loaded."""
    knows_state = not needs_tools and (overrides.get("state") or ReachConfig().state or find_config_file())
    files = [] if knows_state else tool_files(given)
    with redirect_stdout(sys.stderr):
        agent = Agent(settings(files, **overrides), files if needs_tools else [])
    for setting in ("model", "base_url"):  # the rest of a plan may need them
        if value := overrides.get(setting):
            agent.reach._approvals.command.options += ["--" + setting.replace("_", "-"), value]
    with agent:
        yield agent
        with redirect_stdout(sys.stderr):
            wait_for_jobs(agent.reach)


@contextmanager
def opened(given: list[Path] | None, **options: Any) -> Iterator[Reach]:
    """While it is open, what tools print goes to stderr and cannot spoil the command's output."""
    with working(given, **options) as agent, redirect_stdout(sys.stderr):
        yield agent.reach
