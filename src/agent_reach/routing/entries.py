"""Tools and requests, read once into the form that scoring needs."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from agent_reach.catalog.tool import Tool
from agent_reach.routing.encoders.encoder import Encoding
from agent_reach.routing.keywords import is_chinese, terms
from agent_reach.routing.texts import texts_of
from agent_reach.routing.vectors import Stored, VectorCache

_PARAMETER_TOKENS = 48


class Entry(NamedTuple):
    """`vectors` are those of the parameters and then of each view; none when routing by keywords."""

    tool: Tool
    terms: list[str]
    name_terms: list[str]
    in_chinese: bool
    vectors: tuple[Stored, ...]


class Passage(NamedTuple):
    """A request, or one window of a long one."""

    text: str
    terms: list[str]
    encoding: Encoding | None

    @classmethod
    def of(cls, text: str, encoding: Encoding | None) -> "Passage":
        return cls(text, list(dict.fromkeys(terms(text))), encoding)


def read_entries(tools: Iterable[Tool], cache: VectorCache | None) -> dict[Tool, Entry]:
    texts = {tool: texts_of(tool) for tool in tools}
    vectors = (
        cache.get({text: None for own in texts.values() for text in (own.parameters, *own.views)}) if cache else {}
    )
    return {
        tool: Entry(
            tool,
            terms(own.everything),
            terms(own.name),
            is_chinese(terms(tool.description[:200] or tool.name)),
            (_rarest(vectors[own.parameters]), *(vectors[view] for view in own.views)) if cache else (),
        )
        for tool, own in texts.items()
    }


def _rarest(text: Stored) -> Stored:
    """Parameters are most of a tool's tokens, and their common ones say nothing. Ids go by frequency."""
    if len(text.ids) <= _PARAMETER_TOKENS:
        return text
    kept = np.argsort(-text.ids, kind="stable")[:_PARAMETER_TOKENS]
    return Stored(text.pooled.copy(), text.ids[kept], text.tokens[kept])
