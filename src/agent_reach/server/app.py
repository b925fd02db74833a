"""Assembles the HTTP API, MCP and the console behind one authentication check, to serve or to mount."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from contextvars import Context as VariableContext
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from mcp.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from agent_reach.agent.agent import Agent
from agent_reach.errors import ConfigError
from agent_reach.server import discovery
from agent_reach.server.access import AuthMiddleware
from agent_reach.server.api import accounts, approvals, calls, conversations, monitoring
from agent_reach.server.api.deps import ERROR_RESPONSES, add_error_handlers
from agent_reach.server.auth import Authenticator, Principal, TokenStore, principals_by_token
from agent_reach.server.console import add_console
from agent_reach.server.console.sessions import ConsoleSessions
from agent_reach.server.limits import LimitsMiddleware, check_rate
from agent_reach.server.mcp import mcp_server
from agent_reach.server.mcp_relay import McpRequest
from agent_reach.server.metrics import Metrics
from agent_reach.server.oidc import OidcVerifier
from agent_reach.types.context import Context

log = logging.getLogger("agent_reach.server")


def create_app(
    agent: Agent, authenticate: Callable[[Request], Context | Awaitable[Context | None] | None] | None = None
) -> ASGIApp:
    """Return the HTTP API, MCP and the console as an ASGI application, to mount under any path or to run alone.

    It needs no lifespan events. It does not check the `Host` header, and does not close the agent.

    Args:
        agent: The agent whose tools and model are served.
        authenticate: A sync or async function that returns a request's caller, or None to answer 401. It may raise an
            `HTTPException`, and cannot read the body. Scopes such as `reach:approve` allow what they allow a token.
            `reach:owner` gives the owner's powers, which include the whole console, unless the context has a tenant.
            Without this function, the settings `token`, `tokens` and `oidc` identify the callers.

    Raises:
        ConfigError: There is neither `authenticate` nor a token, or a setting is not valid.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"create_app takes an Agent, not {type(agent).__name__}. For a Reach, pass Agent(reach=reach).")
    config = agent.reach.config
    has_tokens = bool(config.token or config.tokens or config.oidc)
    if authenticate is not None:
        if has_tokens:
            log.warning("create_app was given authenticate, so it does not use the settings token, tokens and oidc.")
        return application(agent, Authenticator(authenticate), None)
    if not has_tokens:
        raise ConfigError("create_app cannot tell who calls. Pass authenticate=, or set REACH_TOKEN or tokens.")
    owner_token = config.token.get_secret_value().strip() if config.token else secrets.token_urlsafe()
    owner = Principal(Context(), "owner", is_owner=True)
    return application(agent, principals_by_token(config, owner_token, owner), None)


def application(
    agent: Agent, callers: Mapping[str, Principal] | TokenStore | Authenticator, hosts: Collection[str] | None
) -> ASGIApp:
    """Build the ASGI application. `callers` may be principals by token, and `hosts` is as for `AuthMiddleware`."""
    reach = agent.reach
    check_rate(reach.config.request_rate)
    reach.engine.servers.policy.per_user = reach.engine.handovers.is_gateway = True
    mcp = _McpEndpoint(mcp_server(reach, _principal_of))
    app = FastAPI(
        title="Agent-Reach",
        version=version("agent-reach-router"),
        docs_url=None,  # those pages load their scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        lifespan=mcp.lifespan,
        telemetry={"tracing": False, "logs": False, "operation_spans": False},  # they would hold tokens and requests
    )
    app.state.agent = agent
    app.state.metrics = Metrics(reach.engine)
    app.router.routes.append(Route("/mcp", mcp, include_in_schema=False))
    for router in (calls.router, approvals.router, conversations.router, accounts.router):
        app.include_router(router, prefix="/v1", responses=ERROR_RESPONSES)
    app.include_router(monitoring.router)
    if isinstance(callers, Authenticator):
        source: TokenStore | Authenticator = callers
    else:
        reach.engine.state.events.secrets |= set(callers)
        source = callers if isinstance(callers, TokenStore) else TokenStore(callers)
    oidc = OidcVerifier(reach.config.oidc) if reach.config.oidc and isinstance(source, TokenStore) else None
    app.state.oidc = oidc
    reach.engine.accounts.has_anonymous_callers |= isinstance(source, Authenticator)
    if oidc:
        app.include_router(discovery.router, include_in_schema=False)
    sessions = ConsoleSessions(reach.engine.state, source, oidc) if isinstance(source, TokenStore) else None
    add_console(app, reach, sessions)
    add_error_handlers(app)
    limited = LimitsMiddleware(app, reach.config.request_rate, source.limit_key)
    return AuthMiddleware(limited, app, source, hosts)


class _McpEndpoint:
    """Serves MCP with a session manager that starts at the first request, since a mounted app gets no lifespan events.

    Each event loop has its own manager, in a task that is cancelled at the end of the lifespan or of the loop.
    """

    def __init__(self, server: Server[Any]) -> None:
        self._server = server
        self._managers: dict[asyncio.AbstractEventLoop, asyncio.Future[StreamableHTTPSessionManager]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()
        if loop not in self._managers:
            self._managers[loop] = loop.create_future()
            task = loop.create_task(self._run(loop), context=VariableContext())  # it outlives this caller's variables
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        manager = await asyncio.shield(self._managers[loop])
        await manager.handle_request(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        try:
            yield
        finally:
            for task in list(self._tasks):
                if task.get_loop() is asyncio.get_running_loop():
                    task.cancel()
                    await asyncio.wait([task])

    async def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        manager = StreamableHTTPSessionManager(self._server)
        try:
            async with manager.run():
                self._managers[loop].set_result(manager)
                await loop.create_future()
        finally:
            self._managers.pop(loop).cancel()


def _principal_of(request: McpRequest) -> Principal:
    assert request.request is not None
    principal: Principal = request.request.state.principal
    return principal
