"""The tools that Agent-Reach itself gives a model. Their definitions are short, since most requests carry one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from agent_reach.catalog.definitions import (
    MAX_DESCRIPTION,
    first_sentence,
    full_description,
    signature_line,
    typed_signature,
)
from agent_reach.catalog.outline import outline_of
from agent_reach.catalog.returns import LONG, SHORT, USUAL, return_type
from agent_reach.catalog.tool import Tool, wire_name
from agent_reach.errors import ReachToolError, did_you_mean
from agent_reach.execution.jobs import JobManager
from agent_reach.execution.results import ResultShaper
from agent_reach.routing.directory import entry_of
from agent_reach.routing.route import Route
from agent_reach.routing.router import Router
from agent_reach.text import shorten
from agent_reach.types.call import Outcome, Status
from agent_reach.types.context import Caller

_TIMEOUT_SECONDS = 600  # the first search may have to index the catalogue
_OUTLINE_TOKENS = 1500
_NO_PAGING = 10**9  # the `max_output_tokens` of a tool whose result is one page already
_NOTHING_FITS = "Nothing fits this well, so there may be no tool for it. Those are only the nearest."


def built_in_tools(router: Router, shaper: ResultShaper, jobs: JobManager) -> dict[str, Tool]:
    """Return the built-in tools of one `Reach`, by name."""

    def find_tools(query: str, caller: Caller) -> Route:
        return router.find(query, caller)

    def call_tool(name: str, arguments: dict[str, Any] | None = None) -> None:
        """Reached only by a call that `unwrap_call_tool` could not make sense of."""
        raise ReachToolError("Give call_tool the name of another tool, and all of that tool's arguments in arguments.")

    def read_result(result_id: str, caller: Caller, page: int = 0, search: str = "", select: str = "") -> str:
        page = page or (1 if search or select else 2)
        return shaper.read(caller.conversation_key, result_id, page, search=search, selection=select)

    def get_task(task_id: str, caller: Caller) -> Outcome:
        if (outcome := jobs.get(task_id, caller.conversation_key)).id is None:
            raise ReachToolError(outcome.text)
        return outcome

    text = {"type": "string"}
    tools = [
        _tool(
            find_tools,
            "Get more tools. The query is a task, exact tool names or a group.",
            {"query": text},
            summarize=_list_found,
        ),
        _tool(
            call_tool,
            "Call a tool that was only described to you.",
            {"name": text, "arguments": {"type": "object", "additionalProperties": True}},
        ),
        _tool(
            read_result,
            "Page through a stored result, search it (text or regex) or select from its JSON (JMESPath).",
            {"result_id": text, "page": {"type": "integer", "minimum": 1}, "search": text, "select": text},
            optional=("page", "search", "select"),
            max_output_tokens=_NO_PAGING,
        ),
        _tool(
            get_task,
            "Get the progress or the result of a background task.",
            {"task_id": text},
            summarize=_describe_task,
            max_output_tokens=_NO_PAGING,
        ),
    ]
    return {tool.name: tool for tool in tools}


def describe_search(route: Route, heading: str, describe: Callable[[Tool], str]) -> str:
    """Return what `find_tools` tells the model: `heading`, a line from `describe` for each new tool, and notes."""
    selection = route.selection
    search = selection.choice.search
    found = [tool for tool in route.tools if tool in selection.wanted]
    already_shown = [tool for tool in found if tool in search.already_shown or tool.priority == "core"]
    new = [describe(tool) for tool in found if tool not in already_shown]
    lines = [heading, *new] if new else []
    if already_shown:
        lines.append(f"You already have these: {_names(already_shown)}.")
    if selection.left_out:
        lines.append(
            f"There was no room for these. Ask for them by name: {', '.join(map(wire_name, selection.left_out))}."
        )
    if found and not search.fits_well:
        lines.append(_NOTHING_FITS)
    if search.unknown:
        hint = did_you_mean(search.unknown[0], (wire_name(tool.name) for tool in selection.choice.visible))
        lines.append(f"There is no tool named {shorten(', '.join(search.unknown), 300)}.{hint}")
    lines += filter(None, (_details(route, tool, words) for tool, words in search.asked_about.items()))
    return "\n".join(lines) or "There are no other tools. Tell the user what you cannot do."


def _details(route: Route, tool: Tool, words: Sequence[str]) -> str:
    """Return the part of a tool that was asked for, or else whatever its definition may lack."""
    search, outline = route.selection.choice.search, outline_of(tool)
    is_shrunk = tool.name in route.shrunk or tool.name in route.selection.left_out
    tokens = _OUTLINE_TOKENS // len(search.asked_about)
    if outline.has_part(words) and (is_shrunk or route.selection.wanted == [tool]):
        return outline.show(outline.locate(words), tokens)
    parts = [outline.show(outline.locate([]), tokens)] if is_shrunk else []
    text = full_description(tool)
    sent = full_description(tool, returns=route.selection.shows_returns)
    if len(text) > len(first_sentence(text)) if is_shrunk else len(sent) > MAX_DESCRIPTION:
        parts.append(f"The description of {wire_name(tool.name)}:\n{text}")
    if route.selection.shows_returns:
        whole = return_type(tool, max(USUAL, LONG // len(search.asked_about)))
        if whole != return_type(tool, SHORT if is_shrunk else USUAL):
            parts.append(f"{wire_name(tool.name)} -> {whole}")
    return "\n".join(parts)


def _tool(
    function: Callable[..., Any],
    description: str,
    properties: dict[str, Any],
    optional: Sequence[str] = (),
    **options: Any,
) -> Tool:
    required = [name for name, schema in properties.items() if "default" not in schema and name not in optional]
    parameters = {"type": "object", "properties": properties, "required": required}
    return Tool(function.__name__, description, parameters, function, risk="low", timeout=_TIMEOUT_SECONDS, **options)


def _describe_task(task: Outcome) -> str:
    is_open = task.status in (Status.STARTED, Status.NEEDS_APPROVAL)
    return task.text if is_open else f"{task.name} ended as '{task.status}'.\n{task.text}"


def _list_found(route: Route) -> str:
    returns = route.selection.shows_returns
    heading = "You can now call these. If none fits, tell the user what you cannot do."
    text = describe_search(route, heading, partial(_line_for, returns=returns))
    listed = route.selection.choice.search.listed
    if not listed:
        return text
    entries = (entry_of(tool, returns=returns) for tool in listed)
    return "\n".join([text, "The rest of the group, which call_tool can run:", *entries])


def _line_for(tool: Tool, *, returns: bool) -> str:
    signature = typed_signature(tool, SHORT) if returns else signature_line(tool)
    return f"- {signature.replace(tool.name, wire_name(tool.name), 1)} {first_sentence(tool.description)}"


def _names(tools: list[Tool]) -> str:
    return ", ".join(wire_name(tool.name) for tool in tools)
