"""Splits Toolspec text into tools, and each tool into its headed sections."""

import re
import unicodedata
from dataclasses import dataclass, field
from textwrap import dedent

from agent_reach.catalog.options import CHECKS
from agent_reach.errors import DefinitionError, nearest, pasting_hint
from agent_reach.sources.toolspec.types import starts_with_a_type

# The first spelling is the one that is written. Options that are not here go by their own names.
_SPELLINGS = {
    "name": "Tool Name|Tool|Name|工具名称|工具名|工具|名称",
    "description": "Description|描述|工具描述|功能描述|说明|功能",
    "parameters": "Parameters|Parameter|Params|Arguments|Args|参数|参数说明|参数列表|输入参数",
    "schema": "Schema",
    "input_format": "Input Format|Input Example|Input|输入格式|输入示例|输入",
    "output_format": "Output Format|Output Example|Output|Returns|输出格式|输出示例|输出|返回|返回值",
    "risk": "Risk Level|Risk|风险等级|风险级别|风险",
    "when_to_use": "When to use|使用场景|适用场景|使用时机|何时使用",
    "examples": "Examples|示例请求",
    "keywords": "Keywords|关键词",
    "needs": "Needs|前置工具",
    "version": "Version|版本",
    "priority": "Priority|优先级",
    "scopes": "Scopes|权限",
    "timeout": "Timeout|超时",
    "handler": "Handler|处理函数",
}
_SPELLINGS |= {
    option: option.replace("_", " ").capitalize()
    for option in CHECKS
    if option not in (*_SPELLINGS, "available_when", "summarize")
}
TITLES = {key: spellings.partition("|")[0] for key, spellings in _SPELLINGS.items()}

_HEADED = re.compile(
    r"(?P<mark>#+\s*|[-*•]\s+|\d+[.、)]\s*)?(?P<bold>\*\*)?(?P<title>\w[\w -]{0,30}?)\**\s*(?:[:：]\**\s*(?P<rest>.*))?"
)
_RISK = re.compile(r"[*`]*(?:(?:low|medium|high)\b|[低中高])", re.IGNORECASE)
# These titles also open sentences of prose ("Needs: an API key"), so they are headings only above such a value.
_VALUES = {"needs": re.compile(r"(?:[^\s,，、]+(?:\s*[,，、]\s*|$))*"), "output_schema": re.compile(r"(?:\{.*)?")}
_DECORATION = re.compile(r"```\w*|[-=*_]{3,}|#+ .*")


def _squeezed(title: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", title))).casefold()


_KEYS = {_squeezed(spelling): key for key, spellings in _SPELLINGS.items() for spelling in spellings.split("|")}


@dataclass
class Section:
    """`lines` are numbered as in the file. `style` is how the heading is set: its indent and its bullet."""

    line: int
    style: tuple[int, bool]
    lines: list[tuple[int, str]] = field(default_factory=list)

    @property
    def text(self) -> str:
        first, *others = (text for _, text in self.lines)
        return "\n".join([first, dedent("\n".join(others))]).strip()


def read_sections(text: str) -> list[dict[str, Section]]:
    """Whatever stands above the first heading is a title, and Markdown's rules and fences are passed over."""
    if (escape := text.find("\x1b")) >= 0:
        raise DefinitionError(f"line {len(text[: escape + 1].splitlines())}: it cannot be read.{pasting_hint(text)}")
    tools: list[dict[str, Section]] = []
    current = ""
    for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        style = len(line) - len(line.lstrip()), bool(re.match(r"\s*[-*•]\s", line))
        match = _HEADED.fullmatch(line.strip())
        if match and current and _belongs_to(current, tools[-1][current], style, match):
            match = None
        if match and (key := _key_of(match, number)):
            if key == "name":
                tools.append({})
            if not tools or key in tools[-1]:
                raise DefinitionError(f"line {number}: {TITLES[key]} needs a Tool Name of its own above it.")
            current, tools[-1][key] = key, Section(number, style, [(number, match["rest"] or "")])
        elif current and not _DECORATION.fullmatch(line.strip()):
            tools[-1][current].lines.append((number, line.rstrip()))
    return tools


def _belongs_to(key: str, section: Section, style: tuple[int, bool], match: re.Match[str]) -> bool:
    """A parameter may well be called `name` or `timeout`, and prose may hold a list."""
    if key == "parameters" and match["title"].isidentifier() and starts_with_a_type(match["rest"] or ""):
        return True
    is_set_in = style[0] > section.style[0] + 1 or style[1] > section.style[1]
    return key != "name" and is_set_in and not _is_unmistakable(key, match)


def _is_unmistakable(under: str, match: re.Match[str]) -> bool:
    """However it is set, such a line is a heading. Taken for prose, it would cost a tool its risk or its scopes."""
    key = _KEYS.get(_squeezed(match["title"]))
    if key is None or match["rest"] is None:
        return False
    if key == "risk" and _RISK.match(match["rest"]):
        return True
    return " " in match["title"].strip() or (under != "parameters" and key in ("parameters", "handler", "scopes"))


def _key_of(match: re.Match[str], number: int) -> str | None:
    if match["rest"] is None and not (match["bold"] or (match["mark"] or "").startswith("#")):
        return None
    title = _squeezed(match["title"])
    if (value := _VALUES.get(_KEYS.get(title, ""))) and not value.fullmatch(match["rest"] or ""):
        return None
    if title in _KEYS or match["rest"] is None:
        return _KEYS.get(title)
    # A misspelt heading would quietly become part of the section above it, and take the tool's risk with it.
    if len(title) > 5 and (meant := nearest(title, (known for known in _KEYS if len(known) > 7), cutoff=0.87)):
        raise DefinitionError(
            f"line {number}: {match['title']!r} is no heading. Did you mean {TITLES[_KEYS[meant]]!r}?"
        )
    return None
