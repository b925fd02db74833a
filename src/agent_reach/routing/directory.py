"""Lists every tool that a caller may use, in the richest form that fits a number of tokens."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from agent_reach.catalog.definitions import describe_type, first_sentence, object_root
from agent_reach.catalog.returns import SHORT, returns_note
from agent_reach.catalog.risk import nouns_of
from agent_reach.catalog.schema import Schema, alternatives
from agent_reach.catalog.tool import Tool, wire_key, wire_name
from agent_reach.text import count_tokens, fitting_length

OTHER = "other"

_MAX_GROUPS = 60
_TOKENS_FOR_A_GROUP = 8
_TOKENS_FOR_A_SIGNATURE = 4  # at least
_MAX_OPTIONAL = 3
_MAX_TYPED_OPTIONAL = 8
_SUMMARY_TOKENS = 11
_CALLABLE = "All tools, which call_tool can run now:"
_CLAUSE_END = re.compile(r"[,;:，；：。(（]|\.$| - ")
_NAMESPACE = re.compile(r"(.+?)(?:__|[./:])(?=.)")


class Directory(NamedTuple):
    """One form of the list. With `has_signatures`, a model can call a tool from it. `has_summaries` costs the most."""

    text: str
    has_signatures: bool = False
    has_summaries: bool = False


def directories_of(tools: Sequence[Tool], groups: dict[str, list[Tool]], most_tokens: int) -> Iterator[Directory]:
    """The forms that might fit, richest first: signatures with a few words, signatures, names, and groups."""
    if len(tools) <= most_tokens:  # no entry takes less than a token
        yield Directory("\n".join([_CALLABLE, *map(entry_of, tools)]), has_signatures=True, has_summaries=True)
        yield Directory(" ".join([_CALLABLE, *map(signature_of, tools)]), has_signatures=True)
        yield Directory(" ".join(["All tools:", *(wire_name(tool.name) for tool in tools)]))
    yield Directory("All tools, by group: " + ", ".join(f"{name} ({len(own)})" for name, own in groups.items()))


def typed_directories_of(tools: Sequence[Tool], most_tokens: int, *, returns: bool = False) -> Iterator[Directory]:
    """Richer forms, whose signatures have types, for where there is more room than in a routed request.

    With `returns`, the forms that also have the types of the tools' values come first.
    """
    if len(tools) > most_tokens // _TOKENS_FOR_A_SIGNATURE:
        return
    for with_returns in [True, False] if returns else [False]:
        entries = (typed_entry_of(tool, returns=with_returns) for tool in tools)
        yield Directory("\n".join([_CALLABLE, *entries]), has_signatures=True, has_summaries=True)
        signatures = (_entry(tool, _typed_signature_of(tool), returns=with_returns) for tool in tools)
        yield Directory("\n".join([_CALLABLE, *signatures]), has_signatures=True)


def typed_entry_of(tool: Tool, *, returns: bool = False) -> str:
    """Such as `edit(path,edits:{old,new}[],dry?:boolean) Edit a file`. A parameter with no type is text."""
    return _entry(tool, _typed_signature_of(tool), _summary_of(tool), returns=returns)


def entry_of(tool: Tool, *, returns: bool = False) -> str:
    """A tool's signature, and the first few words of its description."""
    return _entry(tool, signature_of(tool), _summary_of(tool), returns=returns)


def signature_of(tool: Tool) -> str:
    """Such as `find_invoices(customer_id,days?)`: every required parameter, and the first few optional ones."""
    root = object_root(tool.parameters)
    required = root.get("required", [])
    optional = [f"{wire_key(name)}?" for name in root["properties"] if name not in required]
    more = ["…"] if len(optional) > _MAX_OPTIONAL else []
    return f"{wire_name(tool.name)}({','.join([*map(wire_key, required), *optional[:_MAX_OPTIONAL], *more])})"


def groups_of(tools: Sequence[Tool], most_tokens: int) -> dict[str, list[Tool]]:
    """Each tool in one group: that of its server, API or namespace, or else of the commonest noun in its name.

    Groups that there is no room for in `most_tokens` are merged into one, called "other".
    """
    has_namespaces = len({_namespace_of(tool) for tool in tools}) > 1
    counts = Counter(noun for tool in tools for noun in set(_singular_nouns(tool)))
    groups = defaultdict(list)
    for tool in tools:
        # A word that most names have, such as a product's, tells none apart.
        nouns = [noun for noun in _singular_nouns(tool) if 1 < counts[noun] <= max(2, len(tools) // 2)]
        namespace = _namespace_of(tool) if has_namespaces else ""
        groups[namespace or max(nouns, key=counts.__getitem__, default=OTHER)].append(tool)
    largest = sorted(groups.keys() - {OTHER}, key=lambda name: (-len(groups[name]), name))
    count = min(_MAX_GROUPS, most_tokens // _TOKENS_FOR_A_GROUP)
    others = [tool for name in [OTHER, *largest[count:]] for tool in groups[name]]
    return {name: groups[name] for name in sorted(largest[:count])} | ({OTHER: others} if others else {})


def members_of(group: str, tools: Sequence[Tool], groups: dict[str, list[Tool]]) -> list[Tool]:
    """The tools of the server, API or namespace of that name, or else those of one of the `groups`."""
    wanted = group.casefold()
    by_name = {name.casefold(): own for name, own in groups.items()}
    in_namespace = [tool for tool in tools if _namespace_of(tool).casefold() == wanted]
    return in_namespace or by_name.get(wanted) or by_name.get(_singular(wanted)) or []


def _entry(tool: Tool, signature: str, summary: str = "", *, returns: bool) -> str:
    return " ".join(filter(None, [signature, returns_note(tool, SHORT) if returns else "", summary]))


def _typed_signature_of(tool: Tool) -> str:
    return f"{wire_name(tool.name)}({_typed_fields(object_root(tool.parameters), tool.parameters, depth=1)})"


def _typed_fields(shape: Schema, root: Schema, depth: int) -> str:
    fields, required = shape["properties"], shape.get("required", [])
    optional = [name for name in fields if name not in required]
    parts = [
        f"{wire_key(name)}{'' if name in required else '?'}:{_type_of(field, root, depth)}".removesuffix(":string")
        for name, field in fields.items()
        if name in required or name in optional[:_MAX_TYPED_OPTIONAL]
    ]
    return ",".join([*parts, "…"] if len(optional) > _MAX_TYPED_OPTIONAL else parts)


def _type_of(field: Any, root: Schema, depth: int) -> str:
    shapes = [shape for shape in alternatives(field, root) if shape.get("type") != "null"]
    if depth and len(shapes) == 1:
        if shapes[0].get("properties"):
            return f"{{{_typed_fields(shapes[0], root, depth - 1)}}}"
        if isinstance(items := shapes[0].get("items"), dict):
            inner = alternatives(items, root)
            if len(inner) == 1 and inner[0].get("properties"):
                return f"{_type_of(items, root, depth)}[]"
    return describe_type(field, root).replace(" | ", "|")


def _summary_of(tool: Tool) -> str:
    """A name that is not ASCII stands first, since its form on the wire has lost the words."""
    clause = _CLAUSE_END.split(first_sentence(tool.description))[0].strip()
    text = clause if tool.name.isascii() else f"{tool.name} {clause}".strip()
    if (length := fitting_length(text, _SUMMARY_TOKENS, count_tokens)) == len(text):
        return text
    return re.sub(r" [A-Za-z'-]*$", "", text[: length + 1]) + "…"


def _namespace_of(tool: Tool) -> str:
    if tool.handler and tool.handler.source:
        return tool.handler.source
    return match[1] if (match := _NAMESPACE.match(tool.name)) else ""


def _singular_nouns(tool: Tool) -> list[str]:
    return list(map(_singular, nouns_of(tool.name)))


def _singular(noun: str) -> str:
    return re.sub(r"(?<=..[^siu])s$", "", re.sub("ies$", "y", noun))
