"""The MCP gateway: a server that offers a catalogue, and the resources and prompts of the servers behind it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.context import CallNext, HandlerResult
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from typing_extensions import override

from agent_reach.catalog.json import unwrap_call_tool
from agent_reach.engine import Engine
from agent_reach.mcp_servers import instructions_text
from agent_reach.reach import Reach
from agent_reach.routing.route import Route
from agent_reach.server.auth import Principal
from agent_reach.server.mcp_approvals import ask_for_approval, caller_of, resume_with_answer
from agent_reach.server.mcp_listing import RoutedListing, direct_tools, promised_schema
from agent_reach.server.mcp_relay import Exchanges, McpRequest
from agent_reach.server.mcp_resources import ResourcesAndPrompts
from agent_reach.server.mcp_results import as_result, with_promised_content
from agent_reach.types.call import Outcome, Status
from agent_reach.types.context import Caller, RemoteClient

PAGE_TOKENS = 20_000  # a little under the 25,000 beyond which Claude Code refuses a result
STORE_FROM_TOKENS = 1000  # the notice of a stored result adds about 5% to one of this size
SECONDS_BETWEEN_CHECKS = 1.0

_NO_PAGING = 10**9
_SECONDS_FOR_INSTRUCTIONS = 8.0  # a client gives up on a handshake after about ten
_INSTRUCTIONS = "This server has more tools than it lists. Look for them with find_tools, and use them with call_tool."


def mcp_server(reach: Reach, principal_of: Callable[[McpRequest], Principal], *, is_local: bool = False) -> Server[Any]:
    """Build the MCP server of a `Reach`. `principal_of` tells whom a request acts for.

    Only a client that `is_local`, and so runs as the same user on the same machine, is asked for its roots.
    """
    is_direct = reach.config.direct
    gateway = _Gateway(reach.engine, principal_of, Exchanges(gives_roots=is_local))
    server = (_DirectServer if is_direct else Server)(
        "agent-reach",
        version=version("agent-reach-router"),
        instructions=None if is_direct else _INSTRUCTIONS,
        get_tool_input_schema=lambda _: None,  # or the SDK would list the tools before each call over HTTP
        on_list_tools=gateway.list_tools,
    )
    add, resources = server.add_request_handler, gateway.resources
    add("tools/call", types.CallToolRequestParams, gateway.call_tool)
    add("resources/list", types.PaginatedRequestParams, resources.list_resources)
    add("resources/templates/list", types.PaginatedRequestParams, resources.list_templates)
    add("resources/read", types.ReadResourceRequestParams, resources.read_resource)
    add("prompts/list", types.PaginatedRequestParams, resources.list_prompts)
    add("prompts/get", types.GetPromptRequestParams, resources.get_prompt)
    add("completion/complete", types.CompleteRequestParams, resources.complete)
    if is_direct:
        server.middleware.append(gateway.add_instructions)
        server.add_notification_handler("notifications/initialized", types.NotificationParams, gateway.notify)
        add("subscriptions/listen", types.SubscriptionsListenRequestParams, gateway.listen)
    return server


class _DirectServer(Server[Any]):
    """Says that it announces changes to its tools, and to nothing else."""

    @override
    def get_capabilities(self, *arguments: Any, **options: Any) -> types.ServerCapabilities:
        capabilities = super().get_capabilities(*arguments, **options)
        capabilities.tools = types.ToolsCapability(list_changed=True)
        capabilities.resources, capabilities.prompts = types.ResourcesCapability(), types.PromptsCapability()
        return capabilities


class _Gateway:
    def __init__(self, engine: Engine, principal_of: Callable[[McpRequest], Principal], exchanges: Exchanges) -> None:
        self.resources = ResourcesAndPrompts(engine, principal_of, exchanges)
        self._engine = engine
        self._principal_of = principal_of
        self._exchanges = exchanges
        self._routed = RoutedListing(engine)

    async def list_tools(self, request: McpRequest, _: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        """Answer `tools/list` with the caller's core tools and the built-in ones, or in direct mode with all."""
        engine, config = self._engine, self._engine.config
        if config.direct or config.directory or engine.catalog.override_rules.sets_priority:
            await engine.servers.await_all()
        build = partial(direct_tools, engine) if config.direct else self._routed.tools
        return types.ListToolsResult(tools=await asyncio.to_thread(build, self._principal_of(request).context))

    async def call_tool(self, request: McpRequest, params: types.CallToolRequestParams) -> HandlerResult:
        """Answer `tools/call`. If the call needs approval, ask the client's user where that is possible."""
        principal = self._principal_of(request)
        return await self._exchanges.answer(request, params, principal, partial(self._call, request, params, principal))

    async def _call(
        self, request: McpRequest, params: types.CallToolRequestParams, principal: Principal, client: RemoteClient
    ) -> HandlerResult:
        engine = self._engine
        caller = replace(caller_of(principal, request), client=client, page_tokens=self._page_tokens)
        if not engine.config.direct and not principal.is_anonymous:  # whose next request could not refer to it
            caller = replace(caller, store_from_tokens=STORE_FROM_TOKENS)
        if params.request_state is not None:
            result = await resume_with_answer(engine, principal, request, params)
            return self._result(result, caller) if isinstance(result, Outcome) else result
        name, arguments = unwrap_call_tool(params.name, params.arguments)
        if name == "find_tools":
            await engine.servers.await_all()
        outcome = await engine.call(name, arguments, caller)
        if outcome.status is not Status.NEEDS_APPROVAL:
            return self._result(outcome, caller)
        result = await ask_for_approval(engine, principal, request, outcome)
        return self._result(result, caller) if isinstance(result, Outcome) else result

    @property
    def _page_tokens(self) -> int | None:
        """The client keeps its own model's context, and each further page would cost that model a request."""
        config = self._engine.config
        if "max_output_tokens" in config.model_fields_set:
            return None
        return _NO_PAGING if config.direct else PAGE_TOKENS

    def _result(self, outcome: Outcome, caller: Caller) -> dict[str, Any]:
        engine, tool = self._engine, self._engine.catalog.get(outcome.name)
        notes = self._routed.search_notes(outcome.value, caller.context) if isinstance(outcome.value, Route) else []
        result = as_result(outcome, tool, notes)
        if tool is None or tool.handler is None:
            return result
        if outcome.raw is not None:
            self.resources.note_links(caller, tool.handler.source, outcome.raw.get("content", []))
        return with_promised_content(result, promised_schema(engine, tool)) if engine.config.direct else result

    # Direct mode

    async def add_instructions(self, ctx: McpRequest, call_next: CallNext) -> HandlerResult:
        """A middleware that puts the instructions of the caller's servers into the handshake."""
        result = await call_next(ctx)
        if ctx.method not in ("initialize", "server/discover") or not isinstance(result, dict):
            return result
        servers = self._engine.servers
        with anyio.move_on_after(_SECONDS_FOR_INSTRUCTIONS):
            await servers.await_all()
        text = instructions_text(servers.instructions_of(servers.permitted(self._principal_of(ctx).context)))
        return result | {"instructions": text} if text else result

    async def notify(self, request: McpRequest, _: object) -> None:
        """Tell a client of an older revision whenever its tools change, for as long as it is connected."""
        await self._watch_tools(request, request.session.send_tool_list_changed)

    async def listen(self, request: McpRequest, params: types.SubscriptionsListenRequestParams) -> HandlerResult:
        """Answer `subscriptions/listen`, of which only changes to the tools are honoured."""
        bus = InMemorySubscriptionBus()
        params.notifications = types.SubscriptionFilter(tools_list_changed=params.notifications.tools_list_changed)
        watching = asyncio.create_task(self._watch_tools(request, partial(bus.publish, ToolsListChanged())))
        try:
            return await ListenHandler(bus)(request, params)
        finally:
            watching.cancel()

    async def _watch_tools(self, request: McpRequest, announce: Callable[[], Awaitable[None]]) -> None:
        context, catalog = self._principal_of(request).context, self._engine.catalog
        snapshot, tools = catalog.snapshot(), list(self._engine.router.visible(context))
        while True:
            await asyncio.sleep(SECONDS_BETWEEN_CHECKS)
            if catalog.snapshot() is not snapshot:
                snapshot, before, tools = catalog.snapshot(), tools, list(self._engine.router.visible(context))
                if set(tools) != set(before):
                    await announce()
