"""An MCP server that shows any catalogue as one short list, with a directory of the rest."""

import asyncio
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.context import CallNext, HandlerResult, ServerMiddleware

from agent_reach.catalog.context import Context
from agent_reach.catalog.outcome import Outcome, Status
from agent_reach.catalog.relay import unwrapped
from agent_reach.catalog.tokens import count_tokens, fitting_length, shorten
from agent_reach.catalog.tool import Tool
from agent_reach.catalog.wire import Definition
from agent_reach.reach import Reach
from agent_reach.server import elicitation
from agent_reach.server.grant import Grant
from agent_reach.server.results import as_result
from agent_reach.tracing import is_traced

Request = ServerRequestContext[Any, Any]

_INSTRUCTIONS = "This server has more tools than it lists. Look for them with find_tools, and use them with call_tool."
_WORDING = {
    "find_tools": "Search for tools that are not listed here{sources}. Say in a sentence what is to be done, "
    "in any language, or give exact tool names or a group. "
    "Use this before you tell the user that you cannot do something.",
    "call_tool": "Call a tool that find_tools lists, or has shown you.",
    "get_task": "Get the progress or the result of a background task, or of a call that waited for approval.",
}
_SOURCE_TOKENS = 100


def mcp_server(reach: Reach, grant_of: Callable[[Request], Grant]) -> Server[Any]:
    gateway = _Gateway(reach, grant_of)
    server = Server(
        "agent-reach",
        version=version("agent-reach-router"),
        instructions=_INSTRUCTIONS,
        get_tool_input_schema=lambda _: None,  # or the SDK would list the tools before each call over HTTP
        on_list_tools=gateway.list_tools,
    )
    server.add_request_handler("tools/call", types.CallToolRequestParams, gateway.call_tool)
    server.middleware[:] = [
        partial(_trace_if_heard, each) if type(each).__name__ == "OpenTelemetryMiddleware" else each
        for each in server.middleware
    ]
    return server


async def _trace_if_heard(tracing: ServerMiddleware[Any], request: Request, call_next: CallNext) -> HandlerResult:
    """The SDK's tracing takes time even with no tracer here, and no trace of the client's to pass on."""
    is_heard = is_traced() or not {"traceparent", "baggage"}.isdisjoint(request.meta or ())
    return await (tracing(request, call_next) if is_heard else call_next(request))


class _Gateway:
    def __init__(self, reach: Reach, grant_of: Callable[[Request], Grant]) -> None:
        self._reach = reach
        self._grant_of = grant_of

    async def list_tools(self, request: Request, _: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        if self._reach.config.directory or self._reach._catalog.patterns.make_core_tools:
            await self._reach._servers.await_all()
        return types.ListToolsResult(tools=await asyncio.to_thread(self._listed, self._grant_of(request).context))

    async def call_tool(self, request: Request, params: types.CallToolRequestParams) -> HandlerResult:
        reach, grant = self._reach, self._grant_of(request)
        if params.request_state is not None:
            return self._result(await elicitation.answered(reach, grant, params))
        name, arguments = unwrapped(params.name, params.arguments)
        if name == "find_tools":
            await self._reach._servers.await_all()
        outcome = await reach.acall(name, arguments, context=grant.context)
        if outcome.status is not Status.NEEDS_APPROVAL:
            return self._result(outcome)
        asked = await elicitation.ask(reach, grant, request, outcome)
        return self._result(asked) if isinstance(asked, Outcome) else asked

    def _result(self, outcome: Outcome) -> dict[str, Any]:
        return as_result(outcome, self._reach.tools.get(outcome.name), self._reach._servers.absent)

    def _listed(self, context: Context) -> list[types.Tool]:
        definitions = self._reach._router.definitions(context)
        sources = ", ".join(self._sources())
        sources = sources and shorten(sources, fitting_length(sources, _SOURCE_TOKENS, count_tokens))
        wording = {
            name: text.format(sources=sources and f", such as those of {sources}") for name, text in _WORDING.items()
        }
        tools = [*definitions.visible.core, *definitions.built_ins.values()]
        return [_described(tool, definitions.forms(tool.name)[0].definition, wording) for tool in tools]

    def _sources(self) -> list[str]:
        apis = {tool.handler.source for tool in self._reach.tools.values() if tool.handler and tool.handler.source}
        return sorted(apis.union(self._reach._servers.names))


def _described(tool: Tool, definition: Definition, wording: dict[str, str]) -> types.Tool:
    shown = definition["function"]
    hints = types.ToolAnnotations(read_only_hint=True)
    if tool.has_side_effects:
        hints = types.ToolAnnotations(destructive_hint=tool.risk == "high", idempotent_hint=tool.idempotent)
    return types.Tool(
        name=shown["name"],
        description=wording.get(tool.name, shown["description"]),
        input_schema=shown["parameters"],
        annotations=None if tool.name == "call_tool" else hints,  # it may be anything, which no hint says best
    )
