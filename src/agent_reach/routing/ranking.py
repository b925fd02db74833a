"""Orders the tools that a caller may use by how well they fit a request."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from agent_reach.catalog.tool import Tool
from agent_reach.config import KEYWORDS_ONLY, ReachConfig
from agent_reach.errors import ConfigError
from agent_reach.routing.catalog_view import CatalogIndex, VisibleTools
from agent_reach.routing.documents import Passage
from agent_reach.routing.encoders.base import EncoderDown, Floats, cache_folder, load_encoder
from agent_reach.routing.example_index import ExampleIndex, ExampleIndexCache, ExampleTrial, Votes
from agent_reach.routing.featurizer import Featurizer
from agent_reach.routing.index import SHORTLIST
from agent_reach.routing.route import Match, Ranking, Reason
from agent_reach.routing.scoring import score
from agent_reach.routing.vectors import OnProgress
from agent_reach.state.records import Example
from agent_reach.state.state import State
from agent_reach.stemming import stem

log = logging.getLogger("agent_reach.routing")

T = TypeVar("T")

SECONDS_WITHOUT_THE_ENCODER = 30.0

_NAMED = 0.99
_NO_SIGN = 0.005
_SUGGESTED = 0.3
_SURELY_LEARNED = 10  # points
_WORTH_NAMING = 1  # point


class _PassageRanking(NamedTuple):
    """What one passage says. `chances` are in order, best first."""

    chances: dict[Tool, float]
    fits: float
    learned: list[Tool]
    suggested: str | None
    same_language: float
    is_small_talk: bool


class Ranker:
    """Ranks with the configured encoder, and by keywords while that cannot be used."""

    def __init__(self, config: ReachConfig, state: State) -> None:
        self._config = config
        self._keywords = Featurizer(None, cache_folder(config))
        encoder = load_encoder(config)
        self._featurizer = Featurizer(encoder, cache_folder(config)) if encoder else self._keywords
        self._examples = {each: ExampleIndexCache(state, each) for each in (self._featurizer, self._keywords)}
        self._down_until: float | None = None

    def rank(self, request: str, visible: VisibleTools, count: int, trial: ExampleTrial | None = None) -> Ranking:
        """Return the best `count` tools, first those that the request names."""
        return self._with_featurizer(lambda featurizer: self._rank(featurizer, request, visible, count, trial))

    def examples_behind(self, request: str, visible: VisibleTools) -> dict[str, Example]:
        """Return, by tool name, the nearest example of each tool that learning raises for this request."""
        return self._with_featurizer(lambda featurizer: self._examples_behind(featurizer, request, visible))

    def read(self, texts: Sequence[str]) -> list[Passage]:
        """A passage for each text."""
        return self._with_featurizer(lambda featurizer: featurizer.read(texts))

    def prepare(self, catalog: CatalogIndex, on_progress: OnProgress | None = None) -> None:
        """Encode all that a first route would, so that it is in the cache."""
        self._with_featurizer(lambda featurizer: featurizer.prepare(catalog, on_progress))

    def forget_requests(self) -> None:
        """Empty the caches that hold users' requests or their words."""
        stem.cache_clear()
        for featurizer, examples in self._examples.items():
            featurizer.forget_requests()
            examples.clear()

    def close(self) -> None:
        """Close the encoder."""
        if self._featurizer.encoder is not None:
            self._featurizer.encoder.close()

    def _with_featurizer(self, work: Callable[[Featurizer], T]) -> T:
        if self._down_until is None or time.monotonic() >= self._down_until:
            try:
                result = work(self._featurizer)
                self._down_until = None
                return result
            except EncoderDown as reason:
                if self._config.require_encoder:
                    raise ConfigError(f"Cannot route: {reason}. Check encoder and encoder_base_url.") from reason
                if self._down_until is None:
                    log.warning("Routing by keywords for now: %s. Check encoder and encoder_base_url.", reason)
                self._down_until = time.monotonic() + SECONDS_WITHOUT_THE_ENCODER
        return work(self._keywords)

    def _examples_for(self, featurizer: Featurizer, tenant: str, trial: ExampleTrial | None) -> ExampleIndex | None:
        if self._config.learning == "off":
            return None
        stored = self._examples[featurizer].current(tenant)
        return trial.applied_to(stored, featurizer, tenant) if trial else stored

    def _examples_behind(self, featurizer: Featurizer, request: str, visible: VisibleTools) -> dict[str, Example]:
        examples, found = self._examples_for(featurizer, visible.tenant, None), []
        for passage in featurizer.passages(request):
            points, voters, suggestion = _votes(featurizer, passage, visible, examples)
            found += [each for each in voters if points.get(each.tool, 0) >= _WORTH_NAMING]
            found += [suggestion] if suggestion else []
        return {example.tool: example for example in reversed(found)}

    def _rank(
        self, featurizer: Featurizer, request: str, visible: VisibleTools, count: int, trial: ExampleTrial | None
    ) -> Ranking:
        examples = self._examples_for(featurizer, visible.tenant, trial)
        parts = [_rank_passage(featurizer, each, visible, count, examples) for each in featurizer.passages(request)]
        named = visible.named_in(request)
        chances = dict.fromkeys(named, _NAMED) | {t: c for t, c in _best_of(parts).items() if t not in named}
        fits = max(_NAMED if named else 0, *(part.fits for part in parts))
        learned = [tool for part in parts for tool in part.learned]
        if suggested := visible.called([name for part in parts if (name := part.suggested)])[:1]:
            chances, fits = _with_suggestion(chances, suggested[0]), max(fits, _SUGGESTED)
        matches = [Match(tool.name, confidence, tool) for tool, confidence in chances.items()][:count]
        reasons = dict.fromkeys([*learned, *suggested], Reason("learned")) | dict.fromkeys(named, Reason("named"))
        is_small_talk = not named and all(part.is_small_talk for part in parts)
        is_trusted = self._config.encoder == KEYWORDS_ONLY and parts[0].same_language >= 0.5
        keyword_fallback = featurizer.encoder is None and not (is_trusted or is_small_talk)
        return Ranking(matches, reasons, fits, keyword_fallback, is_small_talk)


def _rank_passage(
    featurizer: Featurizer, passage: Passage, visible: VisibleTools, count: int, examples: ExampleIndex | None
) -> _PassageRanking:
    index, positions = featurizer.index(visible.catalog), visible.catalog.positions
    allowed = np.ones(len(index.tools), bool)
    allowed[[positions[tool] for tool in visible.hidden]] = False
    learned: Floats = np.zeros(len(index.tools), np.float32)
    points, _, suggestion = _votes(featurizer, passage, visible, examples)
    for tool in visible.called(points):
        learned[positions[tool]] = points[tool.name]
    signals = index.measure(passage, allowed, max(SHORTLIST, count), learned)
    penalties = [examples.penalty(index.tools[at].name) for at in signals.among] if examples else 0
    scores = score(signals, featurizer.weights, learned[signals.among], penalties)
    surely_learned = visible.called(name for name in points if points[name] >= _SURELY_LEARNED)
    is_small_talk = not surely_learned and featurizer.is_small_talk(passage, signals)
    has_signs = passage.encoding is not None or bool(signals.measures["words"].any() or learned.any())
    fits = scores.fits if has_signs and not is_small_talk else min(scores.fits, _NO_SIGN)
    needed = dict(zip(scores.order[:count], scores.needed, strict=False))
    if passage.encoding is None and has_signs:  # by keywords, a tool that shares no word is ranked by nothing
        unrelated = [at for at, words in zip(signals.among, signals.measures["words"], strict=True) if not words]
        needed |= {at: 0 for at in unrelated if at in needed and not learned[at]}
    chances = {index.tools[at]: min(fits * chance, _NAMED) for at, chance in needed.items()}
    suggested = suggestion.tool if suggestion and not is_small_talk else None
    return _PassageRanking(chances, fits, surely_learned, suggested, signals.same_language, is_small_talk)


def _votes(featurizer: Featurizer, passage: Passage, visible: VisibleTools, examples: ExampleIndex | None) -> Votes:
    if examples is None:
        return Votes({}, [], None)
    return examples.score(featurizer.intent_vector(passage), visible.user, lambda name: bool(visible.called([name])))


def _best_of(parts: list[_PassageRanking]) -> dict[Tool, float]:
    best: dict[Tool, float] = {}
    for part in parts:
        for tool, chance in part.chances.items():
            best[tool] = max(best.get(tool, 0), chance)
    return dict(sorted(best.items(), key=lambda item: -item[1]))


def _with_suggestion(chances: dict[Tool, float], tool: Tool) -> dict[Tool, float]:
    """Move a tool that another user's example suggests up to third place, and no higher."""
    ordered = list(chances.items())
    if tool in list(chances)[:3]:
        return chances
    return dict([*ordered[:2], (tool, ordered[:2][-1][1])]) | {t: c for t, c in ordered[2:] if t is not tool}
