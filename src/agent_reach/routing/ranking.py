"""Orders the tools that a caller may use by how well they fit a request."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from agent_reach.catalog.tool import Tool
from agent_reach.config import KEYWORDS_ONLY, ReachConfig
from agent_reach.routing.encoders.encoder import EncoderDown, Floats
from agent_reach.routing.encoders.loading import cache_folder, load_encoder
from agent_reach.routing.entries import Passage
from agent_reach.routing.experience import Experience
from agent_reach.routing.index import SHORTLIST, Index
from agent_reach.routing.reader import Reader, likeness_vector
from agent_reach.routing.recollection import Recollection
from agent_reach.routing.route import Match, Ranking
from agent_reach.routing.scoring import judge
from agent_reach.routing.shelf import View
from agent_reach.state.state import State

log = logging.getLogger("agent_reach.routing")

T = TypeVar("T")

SECONDS_WITHOUT_THE_ENCODER = 30.0

_NAMED = 0.99
_NO_SIGN = 0.005
_SUGGESTED = 0.3
_SURELY_LEARNED = 10  # points


class _Finding(NamedTuple):
    """What one passage says. `chances` are in order, best first."""

    chances: dict[Tool, float]
    fits: float
    suggested: str | None
    same_language: float
    is_small_talk: bool


class Ranker:
    def __init__(self, config: ReachConfig, state: State) -> None:
        self._config = config
        self._keywords = Reader(None, cache_folder(config))
        self._reader = Reader(encoder, cache_folder(config)) if (encoder := load_encoder(config)) else self._keywords
        self._recollections = {reader: Recollection(state, reader) for reader in (self._reader, self._keywords)}
        self._down_until: float | None = None

    def rank(self, request: str, view: View, count: int) -> Ranking:
        """The best `count`, those named outright first."""
        return self._with_a_reader(lambda reader: self._rank(reader, request, view, count))

    def read(self, texts: Sequence[str]) -> list[Passage]:
        return self._with_a_reader(lambda reader: reader.read(texts))

    def _with_a_reader(self, work: Callable[[Reader], T]) -> T:
        if self._down_until is None or time.monotonic() >= self._down_until:
            try:
                result, self._down_until = work(self._reader), None
                return result
            except EncoderDown as reason:
                if self._down_until is None:
                    log.warning("Routing by keywords for now: %s. Check encoder and encoder_base_url.", reason)
                self._down_until = time.monotonic() + SECONDS_WITHOUT_THE_ENCODER
        return work(self._keywords)

    def close(self) -> None:
        if self._reader.encoder is not None:
            self._reader.encoder.close()

    def _rank(self, reader: Reader, request: str, view: View, count: int) -> Ranking:
        index, passages = reader.index(view.shelf), reader.passages(request)
        experience = None if self._config.learning == "off" else self._recollections[reader].current()
        findings = [_find(reader, index, passage, view, count, experience) for passage in passages]
        named = view.named_in(request)
        chances = dict.fromkeys(named, _NAMED) | {t: c for t, c in _best_of(findings).items() if t not in named}
        fits = max(_NAMED if named else 0, *(finding.fits for finding in findings))
        if suggested := view.called([name for finding in findings if (name := finding.suggested)])[:1]:
            chances, fits = _with_suggestion(chances, suggested[0]), max(fits, _SUGGESTED)
        matches = [Match(tool.name, confidence, tool) for tool, confidence in chances.items()][:count]
        chosen = self._config.encoder == KEYWORDS_ONLY
        blind = reader.encoder is None and not (chosen and findings[0].same_language >= 0.5)
        return Ranking(matches, fits, reader.weights.cutoff, blind, all(finding.is_small_talk for finding in findings))


def _find(
    reader: Reader, index: Index, passage: Passage, view: View, count: int, experience: Experience | None
) -> _Finding:
    allowed = np.ones(len(index.tools), bool)
    allowed[[view.shelf.positions[tool] for tool in view.hidden]] = False
    learned: Floats = np.zeros(len(index.tools), np.float32)
    suggested = None
    if experience is not None:
        points, suggested = experience.advise(
            likeness_vector(passage), view.user, lambda name: bool(view.called([name]))
        )
        for tool in view.called(list(points)):
            learned[view.shelf.positions[tool]] = points[tool.name]
    signals = index.measure(passage, allowed, max(SHORTLIST, count), learned)
    doubts = [experience.doubt(index.tools[at].name) for at in signals.among] if experience else 0
    verdict = judge(signals, reader.weights, learned[signals.among], doubts)
    fits = verdict.fits
    is_small_talk = bool(learned.max() < _SURELY_LEARNED) and reader.is_small_talk(passage, signals)
    if is_small_talk:
        fits, suggested = min(fits, _NO_SIGN), None
    elif passage.encoding is None and not (signals.measures["words"].any() or learned.any()):
        fits = _NO_SIGN
    tools = [index.tools[position] for position in verdict.order[:count]]
    chances = {tool: min(fits * needed, _NAMED) for tool, needed in zip(tools, verdict.needed, strict=False)}
    return _Finding(chances, fits, suggested, signals.same_language, is_small_talk)


def _best_of(findings: list[_Finding]) -> dict[Tool, float]:
    best: dict[Tool, float] = {}
    for finding in findings:
        for tool, chance in finding.chances.items():
            best[tool] = max(best.get(tool, 0), chance)
    return dict(sorted(best.items(), key=lambda item: -item[1]))


def _with_suggestion(chances: dict[Tool, float], tool: Tool) -> dict[Tool, float]:
    """Another user's word can bring one tool as far as third place, and no further."""
    ordered = list(chances.items())
    if tool in list(chances)[:3]:
        return chances
    return dict([*ordered[:2], (tool, ordered[:2][-1][1])]) | {t: c for t, c in ordered[2:] if t is not tool}
