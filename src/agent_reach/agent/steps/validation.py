"""Checks the tool and the arguments of a step, without running the tool or importing its code."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from agent_reach.agent.steps.code import uses_of
from agent_reach.agent.steps.prompt import UNKNOWN_VALUE
from agent_reach.agent.steps.references import REFERENCE, BadReference, names_in, substitute, texts_in
from agent_reach.agent.steps.step import NO_TOOL
from agent_reach.agent.structured_output import ModelRetry
from agent_reach.catalog.schema import alternatives, types_of
from agent_reach.catalog.tool import Tool
from agent_reach.guard.guard import Guard
from agent_reach.text import compact_json
from agent_reach.types.call import CallRejected, Status
from agent_reach.types.context import Caller, Context

_PLACEHOLDER = re.compile(
    r"|unknown|n/?a|null|tbd|todo|\?+|\.{3}|…|<[\w ]+>|\{\{.*\}\}"
    r"|not (?:specified|provided|given)|未知|未提供|未指定|待定",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Decision:
    """The result of routing a step.

    `name` is what to call `tool` by, with its version where that matters. `missing` lists the required parameters that
    the step does not supply, and `reason` says why no call can be made. `is_unanswered` is true if that is because the
    model gave no answer at all.
    """

    tool: Tool | None = None
    name: str = NO_TOOL
    arguments: dict[str, Any] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    reason: str = ""
    is_unanswered: bool = False

    def as_dict(self) -> dict[str, Any]:
        """Return the decision in the form that `Agent.route_step` returns."""
        return {"tool": self.name, "arguments": self.arguments} | ({"missing": self.missing} if self.missing else {})


async def validate_call(
    guard: Guard, caller: Caller, tool: Tool, name: str, given: dict[str, Any], variables: Mapping[str, Any] | None
) -> Decision:
    """Substitute the variables, validate the arguments, and return the decision. Raises `ModelRetry`.

    An argument that refers to a value that is not known yet is left as it is. If `variables` is None, braces are plain
    text.
    """
    deferred = {key: value for key, value in given.items() if _awaits_a_value(value, variables or {})}
    try:
        known = {key: value for key, value in given.items() if key not in deferred}
        known = known if variables is None else substitute(known, variables)
        missing = [key for key in required_of(tool) if key not in deferred and _is_absent(key, known, tool)]
        known = {key: value for key, value in known.items() if key not in missing}
        arguments = await guard.validate_without_import(_with_optional(tool, [*missing, *deferred]), known, caller)
    except BadReference as error:
        raise ModelRetry(str(error)) from None
    except CallRejected as rejection:
        raise ModelRetry(_problems(rejection, quoting=variables is None or not names_in(given))) from None
    if unknown := [key for key in deferred if key not in tool.parameters.get("properties", deferred)]:
        raise ModelRetry(f"{tool.name} has no parameter {unknown[0]!r}.")
    reason = f"the step gives no {', '.join(missing)} for {tool.name}" if missing else ""
    return Decision(tool, name, arguments | deferred, missing, reason)


def unknown_tool_in(code: str, guard: Guard, context: Context) -> str:
    """Return a complaint about a tool that a program calls by name and that does not exist, or nothing.

    One that the caller may not use is left to the guard, since the program may never come to that call.
    """
    for name in sorted(uses_of(code).tools):
        try:
            guard.lookup_tool(name, context)
        except CallRejected as rejection:
            if rejection.status is Status.INVALID:
                return rejection.text.split(" Use find_tools")[0]
    return ""


def required_of(tool: Tool) -> list[str]:
    """Return the names of a tool's required parameters."""
    return list(tool.parameters.get("required", ()))


def placeholders(tool: Tool, given: Mapping[str, Any], request: str, *, with_variables: bool) -> list[str]:
    """Return the parameters that hold a placeholder, such as "unknown" or "<city>", that is not in `request`."""

    def is_placeholder(value: Any) -> bool:
        if not isinstance(value, str) or (value and value in request) or (with_variables and REFERENCE.search(value)):
            return False
        return bool(_PLACEHOLDER.fullmatch(value.strip())) and compact_json(value) not in compact_json(tool.parameters)

    return [name for name, value in given.items() if is_placeholder(value)]


def copied_from_example(tool: Tool, given: Mapping[str, Any], request: str) -> list[str]:
    """Return the required parameters whose text comes from the tool's example, and not from `request`."""
    from_example = [
        name
        for name, value in given.items()
        if any(compact_json(text) in tool.input_format and text not in request for text in texts_in(value))
    ]
    return [name for name in required_of(tool) if name in from_example]


def _problems(rejection: CallRejected, *, quoting: bool) -> str:
    """Return the guard's complaints without its advice for chat. Unless `quoting`, remove the values they quote."""
    lines = rejection.text.split("\n")[1:-1] or [rejection.text]
    return "\n".join(
        line if quoting else re.sub(r"; got .*|(?<='): .*", ": the value does not fit.", line) for line in lines
    )


def _awaits_a_value(value: Any, variables: Mapping[str, Any]) -> bool:
    names = names_in(value)
    return all(name in variables for name in names) and any(variables[name] is UNKNOWN_VALUE for name in names)


def _is_absent(name: str, given: Mapping[str, Any], tool: Tool) -> bool:
    schema = tool.parameters.get("properties", {}).get(name, {})
    return name not in given or (
        given[name] is None and types_of(alternatives(schema, tool.parameters)) & {"null"} == set()
    )


def _with_optional(tool: Tool, optional: Collection[str]) -> Tool:
    """Return a definition of `tool` in which these parameters are not required."""
    if not optional:
        return tool
    required = [name for name in required_of(tool) if name not in optional]
    return Tool(tool.name, tool.description, tool.parameters | {"required": required}, risk=tool.risk)
