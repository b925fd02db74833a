"""The servers page: how each MCP server stands, and what to do about its problems."""

import re
from dataclasses import replace
from itertools import groupby
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from starlette.responses import Response

from agent_reach.accounts.manager import SignIn, sign_ins
from agent_reach.engine import Engine
from agent_reach.errors import ReachError
from agent_reach.guard.commands import reach_command
from agent_reach.masking import Masker
from agent_reach.server.console.page import CurrentPage, page_router
from agent_reach.sources.mcp.config import McpServerConfig
from agent_reach.sources.mcp.health import ServerFailure, ServerHealth
from agent_reach.types.context import ConversationKey

if TYPE_CHECKING:
    from agent_reach.accounts.server import ServerAccounts

router = page_router()

MAX_ACCOUNTS_SHOWN = 50


class AccountList(NamedTuple):
    """The first accounts at a server, of `total`. `command` signs the operator in, and is empty if none can."""

    shown: list[SignIn]
    total: int
    command: str
    problem: str = ""


class ServerCard(NamedTuple):
    """One server on the page. A server whose entry is invalid has only `health`, `file` and `doctor_command`.

    `target` is its host or its program. `user_sessions` is None if all users share one session.
    """

    health: ServerHealth
    file: Path | str
    doctor_command: str
    transport: str = ""
    target: str = ""
    user_sessions: int | None = None
    accounts: AccountList | None = None

    @property
    def failures(self) -> list[tuple[ServerFailure, int]]:
        """The latest failures, newest first, each with the number of times in a row that it happened."""
        runs = [list(run) for _, run in groupby(reversed(self.health.failures), lambda failure: failure.message)]
        return [(run[0], len(run)) for run in runs]


@router.get("/console/servers")
async def servers(ctx: CurrentPage) -> Response:
    """Show every MCP server, with those that need attention first."""
    found = sorted(masked_health(ctx.engine), key=lambda each: (not each.is_failing, not each.held, each.name))
    return ctx.render("servers", cards=[await _card(ctx.engine, health) for health in found])


def masked_health(engine: Engine) -> list[ServerHealth]:
    """Return how each server stands, with whatever looks like a secret masked in its errors.

    A connection masks only what its entry marks as secret. A key may also be a part of its URL or an argument.
    """
    return [_masked(engine, health) for health in engine.servers.health()]


def _masked(engine: Engine, health: ServerHealth) -> ServerHealth:
    masker, server = Masker(engine.state.events.secrets, None), engine.servers.get(health.name)

    def mask(text: str) -> str:
        if server and server.config.transport != "stdio":
            host = re.escape(_host(server.config))
            text = re.sub(rf"(?i)(?<=://)(?:[^\s/]*@)?({host}(?::\d+)?)[/?][^\s'\"]*", r"\1/…", text)
        return masker.masked(text)

    failures = tuple(failure._replace(message=mask(failure.message)) for failure in health.failures)
    return replace(health, problem=mask(health.problem), failures=failures)


async def _card(engine: Engine, health: ServerHealth) -> ServerCard:
    if (server := engine.servers.get(health.name)) is None:
        file = next((file for file, names in engine.servers.invalid.items() if health.name in names), "")
        return ServerCard(health, file, _doctor_command(engine, file))
    config = server.config
    return ServerCard(
        health,
        config.file,
        _doctor_command(engine, config.file),
        config.transport,
        _target(config),
        None if config.shared else server.user_sessions,
        await _accounts(engine, server.accounts) if server.accounts and server.accounts.uses_oauth else None,
    )


async def _accounts(engine: Engine, accounts: "ServerAccounts") -> AccountList:
    command = "" if engine.state.location.is_in_memory else accounts.login_command(ConversationKey())
    try:
        holders = await accounts.holders()
        shown = [each for person in holders[:MAX_ACCOUNTS_SHOWN] for each in await sign_ins(accounts, person)]
    except ReachError as error:
        return AccountList([], 0, command, str(error))
    return AccountList(shown, len(holders), command)


def _doctor_command(engine: Engine, file: Path | str) -> str:
    return reach_command("doctor", "--tools", str(file), *engine.state.options)


def _target(config: McpServerConfig) -> str:
    """Arguments, and the path and query of a URL, are left out because they may hold a key."""
    return config.placeholders.mask(PurePath(config.target).name if config.transport == "stdio" else _host(config))


def _host(config: McpServerConfig) -> str:
    return urlsplit(config.target).hostname or ""
