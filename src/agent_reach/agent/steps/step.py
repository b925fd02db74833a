"""Reads one step of a plan, as a person or a planner writes it."""

import json
import re
import textwrap
from collections.abc import Collection, Container, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from agent_reach.agent.steps.references import NAME, REFERENCE
from agent_reach.catalog.json import ArgumentParseError, as_json, parse_arguments
from agent_reach.catalog.registry import RUN_CODE_NAME
from agent_reach.catalog.schema import MAX_DEPTH, json_type, nests_deeper
from agent_reach.errors import DefinitionError, did_you_mean
from agent_reach.text import shorten

NO_TOOL = "none"

_KEYS = ("action", "input", "tool", "arguments", "save_as", "after")
_LABELS = ("name", "id", "step")  # these name the result if the step has no `save_as`
_OTHER_SPELLINGS = {
    "args": "arguments",
    "output": "save_as",
    "depends_on": "after",
    "needs": "after",
    "vars": "variables",
    "动作": "action",
    "输入": "input",
    "工具": "tool",
    "参数": "arguments",
    "代码": "code",
    "保存为": "save_as",
    "依赖": "after",
    "目标": "goal",
    "步骤": "steps",
    "变量": "variables",
    "plan": "steps",
}


@dataclass(frozen=True)
class Step:
    """One step of a plan. The field names are a stored format.

    `tool` is only a hint, unless the step also has `arguments` or has no `action`. A step with `code` is a program,
    and its `action` is only a title.
    """

    action: str = ""
    input: Any = ""
    tool: str | None = None
    arguments: dict[str, Any] | None = None
    save_as: str | None = None
    after: list[str] | None = None
    code: str = ""

    @property
    def is_explicit_call(self) -> bool:
        """Whether the step spells out its call, so that no model is needed to route it."""
        return self.tool is not None and (self.arguments is not None or not self.action)

    @property
    def title(self) -> str:
        """The action, or else the tool's name, shortened to one line."""
        return shorten(" ".join((self.action or self.tool or RUN_CODE_NAME).split()), 100)

    def dump(self) -> dict[str, Any]:
        """Return the fields that are set, as the state keeps them."""
        return {key: value for key, value in asdict(self).items() if value not in (None, "")}


def read_step(data: object, *, strict: bool, with_code: bool = False, tools: Container[str] = ()) -> Step:
    """Return the step in a text or a mapping. Raises `DefinitionError`.

    Planners add keys of their own, so an unknown key is an error only with `strict`. With `with_code`, the step may
    be a program. A call to `run_code` is then one too, unless the catalogue's `tools` have that name.
    """
    keys = (*_KEYS, "code") if with_code else _KEYS
    if not isinstance(data, str | Mapping):
        raise DefinitionError(f"a step is an action or a mapping with {', '.join(keys)}, not {json_type(data)}.")
    given = {"action": data} if isinstance(data, str) else as_data(dict(data))
    fields = read_fields(given, (*keys, *_LABELS), strict=strict)
    if with_code and (code := _code_in(fields, tools, strict=strict)):
        return Step(_text(fields, "action"), save_as=_save_as(fields), after=_after(fields), code=code)
    action, tool = _text(fields, "action"), _text(fields, "tool")
    tool = "" if tool.lower() == NO_TOOL and action else tool
    if not action and not tool:
        raise DefinitionError("a step needs an action, or a tool.")
    if fields.get("arguments") and not tool:
        raise DefinitionError("a step with arguments needs a tool. What a model should work from goes under input.")
    arguments = _arguments(fields) if tool else None
    if not action and arguments is None and fields.get("input"):
        raise DefinitionError("a step with input needs an action. What the tool should be given goes under arguments.")
    return Step(action, fields.get("input", ""), tool or None, arguments, _save_as(fields), _after(fields))


def read_fields(data: Mapping[str, Any], known: Collection[str], *, strict: bool) -> dict[str, Any]:
    """Return the fields that have a value under their standard names, whatever their case, spacing or language."""
    fields: dict[str, Any] = {}
    for spelt, value in data.items():
        key = re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", str(spelt).strip()).lower()
        key = _OTHER_SPELLINGS.get(key, key)
        if strict and key not in known:
            hint = did_you_mean(key, known) or f" Use {', '.join(each for each in known if each not in _LABELS)}."
            raise DefinitionError(f"{shorten(str(spelt), 60)!r} means nothing here.{hint}")
        if key in fields and key in known:
            raise DefinitionError(f"{key} stands twice, spelt in two ways.")
        if value is not None:
            fields[key] = value
    return fields


def as_data(value: Any) -> Any:
    """Return `value` as JSON data, so that it is the same after being saved. Raises `DefinitionError` if too deep."""
    if nests_deeper(value):
        raise DefinitionError(f"it nests more than {MAX_DEPTH} levels deep.")
    return json.loads(as_json(value))


def _code_in(fields: Mapping[str, Any], tools: Container[str], *, strict: bool) -> str:
    """Return the step's program, or nothing if it is not one."""
    others = [key for key in ("tool", "input", "arguments") if fields.get(key)]
    if _text(fields, "tool") == RUN_CODE_NAME and RUN_CODE_NAME not in tools:
        others.remove("tool")
        if "arguments" in others and not fields.get("code"):
            others.remove("arguments")
            if list(fields := _arguments(fields) or {}) != ["code"] or not fields["code"]:
                raise DefinitionError(f"{RUN_CODE_NAME} takes one argument, code.")
    if not _text(fields, "code"):
        if strict and "code" in fields:
            raise DefinitionError("its code is empty.")
        return ""
    if strict and others:
        raise DefinitionError(f"a step with code takes no {others[0]}. The code reads the plan's variables by name.")
    code: str = fields["code"]
    return textwrap.dedent(code).strip("\n") if code[0].isspace() else code


def _arguments(fields: Mapping[str, Any]) -> dict[str, Any] | None:
    try:
        return parse_arguments(fields["arguments"]) if "arguments" in fields else None
    except ArgumentParseError as reason:
        raise DefinitionError(f"its arguments cannot be read: {reason}.") from None


def _save_as(fields: Mapping[str, Any]) -> str | None:
    label = next((fields[key] for key in _LABELS if NAME.fullmatch(str(fields.get(key, "")))), None)
    return _name(fields["save_as"]) if fields.get("save_as") else label


def _after(fields: Mapping[str, Any]) -> list[str] | None:
    after = fields.get("after")
    after = [part for part in re.split("[,，、]", after) if part.strip()] if isinstance(after, str) else after
    return None if after is None else [_name(name) for name in (after if isinstance(after, list) else [after])]


def _text(fields: Mapping[str, Any], key: str) -> str:
    if not isinstance(text := fields.get(key, ""), str):
        raise DefinitionError(f"{key} must be text, not {json_type(text)}. In YAML, quote text that has a colon.")
    return text.strip()


def _name(data: object) -> str:
    name = REFERENCE.sub(r"\1\2", str(data).strip())
    if not NAME.fullmatch(name):
        raise DefinitionError(f"{shorten(name, 60)!r} is no name: use letters, digits and _, starting with a letter.")
    return name
