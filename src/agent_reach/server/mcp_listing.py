"""Builds the gateway's list of tools: a short one with a directory of the rest, or in direct mode every tool."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from mcp import types

from agent_reach.catalog.definitions import full_definition
from agent_reach.catalog.registry import RUN_CODE_NAME
from agent_reach.catalog.schema import Schema
from agent_reach.catalog.tool import Tool
from agent_reach.engine import Engine
from agent_reach.guard.policies import may_need_approval
from agent_reach.lru import LRUCache
from agent_reach.mcp_servers import instructions_text, shortest_within
from agent_reach.routing.directory import Directory, directories_of, typed_directories_of, typed_entry_of
from agent_reach.routing.route import Route
from agent_reach.routing.selection import Definitions
from agent_reach.sources.mcp.results import EXTRAS, INPUT_SCHEMA, is_valid_tool
from agent_reach.text import count_tokens, fitting_length, shorten
from agent_reach.types.context import Context

# The list is sent once and then cached, and a tool that the model can call from it saves a whole request.
DIRECTORY_TOKENS = 5000

_MAX_SOURCE_TOKENS = 100
_MAX_SIBLINGS = 60
_MAX_INSTRUCTIONS = 16_000  # characters of one server's, in the result of a search
_CALLERS_KEPT = 64
_BUILT_IN_DESCRIPTIONS = {
    "find_tools": "Search for tools that are not listed here{sources}. Say in a sentence what is to be done, "
    "in any language, or give a group or the exact names of all the tools that you will need. "
    "Use this before you tell the user that you cannot do something.",
    "call_tool": "Call a tool that find_tools lists, or has shown you. If its signature tells you enough, do not "
    "search first: a call with wrong arguments does not run, and returns the tool's definition.",
    "get_task": "Get the progress or the result of a background task, or of a call that waited for approval.",
}
_ABSENT = "Not searched, because they are not running: {servers}. If one was needed, tell the user."
_SEARCH_FIRST = "These servers have instructions, so search for their tools before you first call one: {servers}."


class RoutedListing:
    """Lists the core tools and the built-in ones."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._directories = LRUCache[Definitions, Directory](_CALLERS_KEPT)

    def tools(self, context: Context) -> list[types.Tool]:
        """Return the list for this caller."""
        definitions = self._engine.router.definitions(context)
        apis = {tool.handler.source for tool in definitions.visible if tool.handler and tool.handler.source}
        sources = ", ".join(sorted(apis.union(self._engine.servers.permitted(context))))
        sources = sources and shorten(sources, fitting_length(sources, _MAX_SOURCE_TOKENS, count_tokens))
        tools = [*definitions.visible.core, *definitions.built_ins.values()]
        if not (sources or len(definitions.visible)):  # a server that is still starting counts as having tools
            tools = [tool for tool in tools if tool.name != RUN_CODE_NAME]
        listed = {tool.name: _portable(self._engine, tool) for tool in tools}
        finding = listed["find_tools"]
        finding.description = _BUILT_IN_DESCRIPTIONS["find_tools"].format(
            sources=sources and f", such as those of {sources}"
        )
        directory = self.directory(definitions)
        usable = [*definitions.visible.core, *(definitions.visible if directory.text else ())]
        if text := "\n\n".join(filter(None, [directory.text, self._instructions(usable)])):
            finding.input_schema["properties"]["query"]["description"] = text
        return list(listed.values())

    def directory(self, definitions: Definitions) -> Directory:
        """Return the richest directory that fits. If the user has set a budget, it is the one that routing gives."""
        if (known := self._directories.get(definitions)) is None:
            known = self._directories.put(definitions, self._best_directory(definitions))
        return known

    def search_notes(self, route: Route, context: Context) -> list[str]:
        """Return what follows the definitions that a search has found, to save the model further searches."""
        servers, selection = self._engine.servers, route.selection
        permitted = servers.permitted(context)
        absent = ", ".join(name for name in servers.absent if name in permitted)
        found = [tool for tool in route.tools if tool in selection.wanted]
        instructions = {
            name: shorten(text, _MAX_INSTRUCTIONS) for name, text in servers.instructions_for(found).items()
        }
        notes = [
            self._siblings(route, found),
            instructions_text(instructions),
            absent and _ABSENT.format(servers=absent),
        ]
        return list(filter(None, notes))

    def _siblings(self, route: Route, found: list[Tool]) -> str:
        """A task's next steps mostly use the same server, so its other tools are listed if the directory cannot."""
        choice = route.selection.choice
        source = found[0].handler.source if found and found[0].handler else ""
        if not source or choice.search.listed:
            return ""
        if self.directory(route.selection.selector.definitions(choice.visible)).has_signatures:
            return ""
        others = [t for t in choice.visible if t.handler and t.handler.source == source and t not in route.tools]
        if not 0 < len(others) <= _MAX_SIBLINGS:
            return ""
        entries = (typed_entry_of(tool, returns=route.selection.shows_returns) for tool in others)
        return "\n".join([f"The other tools of {source}, which call_tool can run:", *entries])

    def _best_directory(self, definitions: Definitions) -> Directory:
        config = self._engine.config
        tools = sorted(definitions.visible, key=lambda tool: tool.name)
        if "context_budget_tokens" in config.model_fields_set or not (config.directory and tools):
            form = definitions.forms("find_tools")[0]
            query = form.definition["function"]["parameters"]["properties"]["query"]
            return Directory(query.get("description", ""), form.has_signatures)
        forms = chain(
            typed_directories_of(tools, DIRECTORY_TOKENS, returns=config.code_mode),
            directories_of(tools, definitions.groups, DIRECTORY_TOKENS),
        )
        return next((form for form in forms if self._engine.count_tokens(form.text) <= DIRECTORY_TOKENS), Directory(""))

    def _instructions(self, tools: Iterable[Tool]) -> str:
        """A model may call these tools without a search, which is what brings their instructions otherwise."""
        instructions = self._engine.servers.instructions_for(tools)
        shown = shortest_within(instructions, self._engine.count_tokens)
        others = ", ".join(name for name in instructions if name not in shown)
        return "\n\n".join(filter(None, [instructions_text(shown), others and _SEARCH_FIRST.format(servers=others)]))


def direct_tools(engine: Engine, context: Context) -> list[types.Tool]:
    """Return every tool that this caller may use, and the built-in tools that the result of one may point to."""
    definitions = engine.router.definitions(context)
    tools = list(definitions.visible)
    is_needed = {
        RUN_CODE_NAME: engine.config.code_mode and bool(tools),
        "read_result": any(_is_paged(engine, tool) for tool in tools),
        "get_task": any(tool.asynchronous or may_need_approval(tool) for tool in tools),
    }
    helpers = [_portable(engine, definitions.built_ins[name]) for name in is_needed if is_needed[name]]
    return [*(_as_it_is(engine, tool) for tool in tools), *helpers]


def promised_schema(engine: Engine, tool: Tool) -> Schema | None:
    """Return the output schema that direct mode lists. A client rejects a result that lacks the promised content.

    So there is none for a result that we may replace, or for an API, whose responses often differ from its document.
    """
    handler, schema = tool.handler, tool.output_schema
    is_replaced = tool.summarize or tool.asynchronous or engine.middleware.functions or _is_paged(engine, tool)
    if is_replaced or handler is None or (handler.is_remote and not handler.listed):
        return None
    return schema if schema and schema.get("type") == "object" else None


def _is_paged(engine: Engine, tool: Tool) -> bool:
    return tool.max_output_tokens is not None or "max_output_tokens" in engine.config.model_fields_set


def _as_it_is(engine: Engine, tool: Tool) -> types.Tool:
    """Return a tool as its source defines it. A client would reject the whole list for one part that is not valid."""
    fields = _portable(engine, tool).model_dump(by_alias=True, exclude_none=True)
    own: dict[str, Any] = {"inputSchema": tool.parameters}
    if tool.handler and (listed := tool.handler.listed):
        meta = listed.get("_meta", {})
        own |= {key: listed[key] for key in ("title", "annotations") if key in listed} | meta.get(EXTRAS, {})
        if INPUT_SCHEMA not in meta and not tool.repairs:
            own["inputSchema"] = listed["inputSchema"]
        if "annotations" not in listed:
            del fields["annotations"]
    own |= {"outputSchema": output_schema} if (output_schema := promised_schema(engine, tool)) else {}
    if not is_valid_tool(fields | own):
        own = {key: value for key, value in own.items() if is_valid_tool(fields | {key: value})}
    return types.Tool.model_validate(fields | own)


def _portable(engine: Engine, tool: Tool) -> types.Tool:
    function = full_definition(tool, returns=engine.config.code_mode)["function"]
    runs_any_tool = tool.name in ("call_tool", RUN_CODE_NAME) and tool.name in engine.catalog.built_in_names
    hints = types.ToolAnnotations(read_only_hint=True)
    if tool.has_side_effects:
        hints = types.ToolAnnotations(destructive_hint=tool.risk == "high", idempotent_hint=tool.idempotent)
    return types.Tool(
        name=function["name"],
        description=_BUILT_IN_DESCRIPTIONS.get(tool.name, function["description"]),
        input_schema=function["parameters"],
        annotations=None if runs_any_tool else hints,  # no hint is true of such a tool
    )
