"""The options that commands share, and the functions that open a `Reach` or an `Agent` from them."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from agent_reach.agent.agent import Agent
from agent_reach.cli.output import echo
from agent_reach.cli.records import wait_for_jobs
from agent_reach.config import ReachConfig, expand_home, find_config_file, read_config_file
from agent_reach.engine import Engine
from agent_reach.errors import ConfigError, DefinitionError, did_you_mean
from agent_reach.hooks import HOOK_VARIABLES
from agent_reach.loading import location_of
from agent_reach.models.connection import ConfiguredModel
from agent_reach.models.endpoint import Endpoint
from agent_reach.models.messages import MeteredModel
from agent_reach.reach import Reach
from agent_reach.sources.openapi.options import ApiOptions
from agent_reach.types.context import Context

ToolFiles = Annotated[
    list[str] | None,
    typer.Option(
        "--tools",
        "-t",
        metavar="PATH",
        help="A file of tools, an mcp.json, or an OpenAPI file or URL; repeatable. Otherwise, those in reach.toml.",
    ),
]
TopK = Annotated[int | None, typer.Option("--top-k", help="The most tools to route.")]
Budget = Annotated[int | None, typer.Option("--budget", help="The most tokens for tool definitions.")]
HintsPath = Annotated[Path | None, typer.Option("--hints", help="The file that `reach enrich` writes.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ModelName = Annotated[str | None, typer.Option("--model", help="The model's name.")]
BaseUrl = Annotated[str | None, typer.Option("--base-url", help="The address of the model's server.")]
User = Annotated[str | None, typer.Option("--user", help="Act for this user.")]
Tenant = Annotated[str | None, typer.Option("--tenant", help="Act for this tenant.")]
TenantFilter = Annotated[str | None, typer.Option("--tenant", help="Only this tenant's.")]
Scopes = Annotated[list[str] | None, typer.Option("--scope", help="A scope that the user holds; repeatable.")]
StateFile = Annotated[
    str | None, typer.Option("--state", help="A SQLite file or a postgresql:// URL. Otherwise, .reach/state.db.")
]


def _use_config_file(path: Path | None) -> None:
    if path is not None:  # as the variable, so that a `Reach` that a file of tools makes has the same settings
        os.environ["REACH_CONFIG"] = str(expand_home(path).absolute())


ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config", callback=_use_config_file, help="The file of settings. Otherwise, REACH_CONFIG or ./reach.toml."
    ),
]


def context_of(user: str | None, scopes: list[str] | None, tenant: str | None = None) -> Context:
    """Return the caller that `--user`, `--scope` and `--tenant` describe."""
    return Context(user, scopes or (), tenant=tenant)


def tool_sources(given: list[str] | None) -> dict[Path | str, Any]:
    """Return the files and URLs of tools, each with its options from reach.toml.

    They are those given with `--tools`, or else those in reach.toml. Raises `ConfigError` if there are none.
    """
    in_file = read_config_file()
    apis = {location_of(api.pop("document")): {"name": name} | api for name, api in in_file.get("apis", {}).items()}
    if len(apis) < len(in_file.get("apis", ())):
        raise ConfigError("Two APIs in reach.toml have the same document. Give each a copy of its own.")
    locations = list(map(location_of, given)) if given else [*map(location_of, in_file.get("tools", ())), *apis]
    if not locations:
        raise ConfigError('There are no tools. Pass --tools FILE, or put tools = ["FILE"] in reach.toml.')
    return {location: apis.get(location, {}) for location in locations}


def build_config(locations: Iterable[Path | str], **given: Any) -> ReachConfig:
    """Return the settings, with the `given` values that are not None.

    If no state is set, all commands share `.reach/state.db`. It lies beside reach.toml, else beside the first file of
    tools, else in the working directory.
    """
    given = {name: value for name, value in given.items() if value is not None}
    config = ReachConfig(**given)
    if config.state is not None:
        return config
    neighbour = find_config_file() or next((location for location in locations if isinstance(location, Path)), None)
    return ReachConfig(**given, state=str((neighbour.parent if neighbour else Path.cwd()) / ".reach" / "state.db"))


@contextmanager
def open_agent(
    given: list[str] | None, *, needs_tools: bool = True, wait: bool = True, **overrides: Any
) -> Iterator[Agent]:
    """Open an `Agent` with the given tools. At the end of the block, wait for the jobs that it started.

    Without `needs_tools`, the files are not loaded and only locate the state. Without `wait`, MCP servers may still be
    starting. `overrides` are settings.
    """
    knows_state = not needs_tools and (overrides.get("state") or ReachConfig().state or find_config_file())
    locations = {} if knows_state else tool_sources(given)
    agent = Agent(build_config(locations, **overrides), [])
    engine = agent.reach.engine
    for setting in ("model", "base_url"):  # an approval may resume a plan, which needs the same model
        if value := overrides.get(setting):
            engine.approvals.command_options += ["--" + setting.replace("_", "-"), value]
    with agent:
        with redirect_stdout(sys.stderr):
            if needs_tools:
                for location, options in locations.items():
                    _load(agent.reach, location, options)
            if wait:
                engine.servers.wait()
        yield agent
        with redirect_stdout(sys.stderr):
            wait_for_jobs(engine)


@contextmanager
def open_reach(given: list[str] | None, **options: Any) -> Iterator[Reach]:
    """Open a `Reach` as `open_agent` does. Meanwhile stdout goes to stderr, so tools cannot spoil the output."""
    with open_agent(given, **options) as agent, redirect_stdout(sys.stderr):
        yield agent.reach


@contextmanager
def open_model(config: ReachConfig) -> Iterator[MeteredModel]:
    """Open the model that the settings name. It connects when it is first asked."""
    with closing(ConfiguredModel(Endpoint.of(config))) as model:
        yield MeteredModel(model)


def load_tools(reach: Reach, given: list[str] | None) -> None:
    """Load the files of tools, if there are any, for a command that turns out to need them."""
    if given or read_config_file().get("tools"):
        for location, options in tool_sources(given).items():
            _load(reach, location, options)


def load_callbacks(reach: Reach, given: list[str] | None) -> None:
    """Load the Python files of tools, for a command that needs only their callbacks. It goes on if a file is broken."""
    for location in map(location_of, given or read_config_file().get("tools", ())):
        if isinstance(location, Path) and location.suffix == ".py":
            try:
                _load(reach, location, {})
            except DefinitionError as error:
                echo(f"No callbacks were loaded from a file. {error}", "yellow", err=True)


def warn_of_unused_overrides(engine: Engine) -> None:
    """Print a warning for each key of the setting `overrides` that matches no tool."""
    tools = [tool for family in engine.catalog.snapshot().families.values() for tool in family]
    for key in engine.catalog.override_rules.unused(tools):
        echo(f"The override {key!r} fits no tool.{did_you_mean(key, engine.catalog)}", "yellow", err=True)


async def warn_after_startup(engine: Engine) -> None:
    """Wait for the MCP servers, and then warn of those that are slow and of overrides that match no tool."""
    await engine.servers.await_all()
    engine.servers.report_slow()
    warn_of_unused_overrides(engine)


def _load(reach: Reach, location: Path | str, options: ApiOptions) -> None:
    """Load a file of tools. If a Python file has a variable `reach` or `agent`, use its hooks and policies."""
    engine = reach.engine
    tools = engine.loader.load(location, options, wait=False)
    found = [getattr(engine.loader.modules.get(location), name, None) for name in HOOK_VARIABLES]
    owners = [each.reach if isinstance(each, Agent) else each for each in found if isinstance(each, Agent | Reach)]
    if not owners:
        return
    file_reach = owners[0]
    engine.approvals.command_has_hooks = True
    middleware = file_reach.engine.middleware.functions
    callbacks = file_reach.engine.callbacks.registered
    for function in middleware:
        if function not in engine.middleware.functions:  # several files may import one `reach`
            reach.use(function)
    for kind, callback in callbacks:
        reach.on(kind, callback)
    policies = file_reach.engine.catalog.overridden("needs_approval", "check")
    for name, policy in policies.items():
        engine.catalog.expect(name)  # it may be in a later file, or on a server that is still starting
        engine.catalog.override(name, policy)
    # In a file that registers nothing, every public function has become a tool, and so have the hooks.
    hooks = [*middleware, *(callback for _, callback in callbacks)]
    hooks += [function for policy in policies.values() for function in policy.values() if callable(function)]
    engine.catalog.own.replace_all(
        [tool for tool in tools if not (tool.handler and tool.handler.code in hooks)], location
    )
