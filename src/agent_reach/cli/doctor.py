"""`reach doctor` starts each MCP server, and says what is wrong with it and what to do."""

import logging
import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from agent_reach.cli.options import AsJson, ConfigFile, StateFile, ToolFiles, build_config, tool_sources
from agent_reach.cli.output import echo, pluralize, print_json
from agent_reach.errors import ConfigError, DefinitionError
from agent_reach.mcp_servers import POLL_INTERVAL, McpServerManager
from agent_reach.programs.sandbox import require_monty
from agent_reach.reach import Reach
from agent_reach.sources.files import prefix_errors, read_server_document
from agent_reach.sources.mcp.config import parse_servers
from agent_reach.sources.mcp.health import ServerHealth

_WHOLE_PATH = "or give the command's whole path. A desktop client has a shorter PATH than your shell."
_ADVICE = {  # by `ServerHealth.cause`
    "no_node": f"Install Node.js, {_WHOLE_PATH}",
    "no_uv": f"Install uv, {_WHOLE_PATH}",
    "not_executable": "Make the command executable, or name its interpreter as the command.",
    "no_program": f"Install the program, {_WHOLE_PATH}",
    "sign_in": "Sign in with that command.",
    "unauthorized": "Sign in with `reach login {name}`, or put a valid token in its headers.",
    "forbidden": "Its credentials lack a permission. Check the token's scopes and the account.",
    "wrong_path": "Check the path of its url, which usually ends in /mcp or /sse.",
    "overloaded": "The server is failing or overloaded. Try later, or tell those who run it.",
    "certificate": "Check https:// in its url. For a private certificate authority, set SSL_CERT_FILE.",
    "unreachable": "Check the host and port of its url, that the server runs, and any proxy.",
    "protocol": "It speaks no revision of MCP that Agent-Reach does. Update the server.",
    "no_package": "Check the package's name in args, and the network.",
    "no_module": "Check args and cwd, and install what it imports.",
    "no_variable": "Give it that value in env. It does not inherit your variables.",
    "silent": "Check that it speaks MCP on this transport. Some servers need an argument such as `stdio`.",
    "unknown": "Check its entry against the server's own instructions. `reach -v doctor` shows all that it prints.",
}


def doctor(
    tools: ToolFiles = None,
    timeout: Annotated[float, typer.Option(min=0, help="How many seconds to wait for the servers.")] = 30,
    state: StateFile = None,
    as_json: AsJson = False,
    _: ConfigFile = None,
) -> None:
    """Start each MCP server, and say what is wrong with it and what to do."""
    locations = tool_sources(tools)
    if not (log := logging.getLogger("agent_reach.sources")).isEnabledFor(logging.INFO):
        log.setLevel(logging.ERROR)  # the report says the same
    config = build_config(locations, state=state)
    found = _check_code_mode() if config.code_mode else []
    with Reach(config.model_copy(update={"code_mode": False}), []) as reach:  # the servers do not depend on it
        servers = reach.engine.servers
        found += _start(servers, [each for each in locations if isinstance(each, Path)])
        deadline = time.monotonic() + timeout
        while any(each.state == "starting" for each in servers.health()) and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL)
        found += servers.health()
    if as_json:
        print_json([_server_data(server) for server in found])
    else:
        _print_report(found)
    if any(server.state != "up" or server.held for server in found):
        raise typer.Exit(1)


def _check_code_mode() -> list[ServerHealth]:
    """Return a finding if the sandbox is not installed."""
    try:
        require_monty()
    except ConfigError as error:
        return [ServerHealth("code_mode", "invalid", str(error))]
    return []


def _start(servers: McpServerManager, files: Iterable[Path]) -> list[ServerHealth]:
    """Start the servers of these files, and return a finding for each file that cannot be used."""
    unusable = []
    for file in files:
        try:
            if (document := read_server_document(file)) is not None:
                with prefix_errors(file):
                    configs, invalid = parse_servers(document, file)
                    servers.check(file, configs)
                servers.invalid[file] = invalid
                servers.start(file, configs)
        except DefinitionError as error:
            unusable.append(ServerHealth(file.name, "invalid", str(error)))
    return unusable


def _advice(server: ServerHealth) -> str:
    if server.state == "invalid":
        return "Correct that, and run `reach doctor` again."
    if server.state == "starting":
        return f"It may still be downloading, so try a longer --timeout. {_ADVICE['silent']}"
    if server.state == "down":
        return _ADVICE[server.cause].format(name=server.name)
    if server.held:
        return f"It has changed {pluralize(server.held, 'tool')}. Review and accept that with `reach changes`."
    return "" if server.tools else "If it should have tools, check its includeTools, excludeTools and args."


def _server_data(server: ServerHealth) -> dict[str, Any]:
    return asdict(server) | {"failures": [each._asdict() for each in server.failures], "advice": _advice(server)}


def _print_report(found: list[ServerHealth]) -> None:
    for server in found:
        is_up = server.state == "up"
        summary = f"up, with {pluralize(server.tools, 'tool')}." if is_up else f"{server.state}. {server.problem}"
        echo(f"{server.name}: {summary}".rstrip(), "green" if is_up else "red")
        for warning in server.warnings:
            echo(f"  Warning: {warning}", "yellow")
        if advice := _advice(server):
            echo(f"  What to do: {advice}")
    if not found:
        echo("These files list no enabled MCP server. `reach import` copies those of your clients.")
