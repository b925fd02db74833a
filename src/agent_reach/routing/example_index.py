"""Scores tools by the learned examples that resemble a request.

The nearest examples vote, by ridge regression. So ten similar examples count little more than one, and a request that
is unlike all of them gets no vote, which leaves room for tools that have no examples.
"""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agent_reach import forks
from agent_reach.errors import StateError
from agent_reach.lru import LRUCache
from agent_reach.routing.encoders.base import Floats
from agent_reach.routing.featurizer import Featurizer
from agent_reach.state.examples import TAUGHT_PER_TOOL
from agent_reach.state.records import Example
from agent_reach.state.state import State

log = logging.getLogger("agent_reach.routing")

POLL_INTERVAL = 2.0
QUORUM = 3

_TENANTS_KEPT = 100
_NEIGHBOURS = 48
_RIDGE = 0.3
_VOTE = 50.0  # points of score for a whole vote
_PENALTY = 1.1  # a tool with much history, none of it like this request, is that much less likely
_UNRELATED = 0.2  # two requests can be this alike for sharing only a name
_SAME_SUBJECT = 0.55
_SAME_REQUEST = 0.7


class Votes(NamedTuple):
    """`points` are added to tools' scores, by name. `voters` are the examples that count, nearest first.

    `suggestion` is an example for a tool that too few other users agree on.
    """

    points: dict[str, float]
    voters: list[Example]
    suggestion: Example | None


class ExampleIndex:
    """Lets the examples that are nearest to a request vote for their tools. `vectors` has a row for each example.

    If it `is_shared_only`, only the owner's examples count, and those that enough users agree on.
    """

    def __init__(self, examples: Sequence[Example], vectors: Floats) -> None:
        self.is_shared_only = False
        self._examples = examples
        self._vectors = vectors
        self._from_owner = np.array([example.is_from_owner for example in examples])
        self._by_user: dict[str | None, list[int]] = defaultdict(list)
        self._taught: dict[str, int] = defaultdict(int)
        for position, example in enumerate(examples):
            self._by_user[example.user].append(position)
            self._taught[example.tool] += example.is_from_owner

    def penalty(self, tool: str) -> float:
        """Return the points that a tool loses for having many examples.

        Only the owner's examples count, so that no user can abuse this.
        """
        return _PENALTY * math.log1p(self._taught.get(tool, 0))

    def score(self, request: Floats, user: str | None, is_usable: Callable[[str], bool]) -> Votes:
        """Return the votes of the examples that count for this user."""
        similarity = self._vectors @ request
        trusted = self._from_owner.copy()
        trusted[[] if self.is_shared_only else self._by_user.get(user, [])] = True
        others = _nearest(similarity, ~trusted, _SAME_SUBJECT)
        trusted[self._confirmed(others, similarity)] = True
        unconfirmed = (self._examples[at] for at in others if similarity[at] >= _SAME_REQUEST)
        suggestion = None if self.is_shared_only else next((e for e in unconfirmed if is_usable(e.tool)), None)
        voters = _nearest(similarity, trusted, 0)[:_NEIGHBOURS]
        return Votes(self._vote(voters, similarity), [self._examples[at] for at in voters], suggestion)

    def with_lesson(self, lesson: Example, vector: Floats) -> "ExampleIndex":
        """Return the index that there would be if the owner taught `lesson`, without what the store would evict."""
        if lesson in self._examples:
            return self
        alike = [e for e in self._examples if (e.tool, e.user, e.tenant) == (lesson.tool, None, lesson.tenant)]
        oldest = [each for each in alike if each.is_from_owner][: 1 - TAUGHT_PER_TOOL]
        evicted = {*oldest, *(each for each in alike if each.query == lesson.query)}
        kept = [at for at, example in enumerate(self._examples) if example not in evicted]
        return ExampleIndex([*(self._examples[at] for at in kept), lesson], np.vstack([self._vectors[kept], vector]))

    def _confirmed(self, nearest_first: list[int], similarity: Floats) -> list[int]:
        """Take each user's closest example for each tool, and discard the top two, to resist manipulation.

        Both of those two must be nearly this request. Otherwise one user could borrow the votes of others whose
        requests were only on the same subject.
        """
        users: dict[str, dict[str | None, int]] = defaultdict(dict)
        for position in nearest_first:
            users[self._examples[position].tool].setdefault(self._examples[position].user, position)
        quorums = [list(own.values()) for own in users.values() if len(own) >= QUORUM]
        return [at for own in quorums if similarity[own[QUORUM - 2]] >= _SAME_REQUEST for at in own[QUORUM - 1 :]]

    def _vote(self, voters: list[int], similarity: Floats) -> dict[str, float]:
        # A request that needed two tools is one voter with a whole vote for each.
        ballots: dict[str, tuple[int, set[str]]] = {}
        for position in voters:
            ballots.setdefault(self._examples[position].query, (position, set()))[1].add(self._examples[position].tool)
        positions = [position for position, _ in ballots.values()]
        vectors = self._vectors[positions]
        kernel = _kernel(vectors @ vectors.T) + _RIDGE * np.eye(len(positions))
        points: dict[str, float] = defaultdict(float)
        for share, (_, tools) in zip(
            np.linalg.solve(kernel, _kernel(similarity[positions])), ballots.values(), strict=True
        ):
            for tool in tools:
                points[tool] += _VOTE * float(share)
        return {tool: total for tool, total in points.items() if total > 0}


class ExampleTrial:
    """Other examples than the stored ones, to see how requests would be routed with them.

    A `lesson` is added as if the owner had taught it. With `shared_only`, no single user's examples count.
    """

    def __init__(self, lesson: Example | None = None, *, shared_only: bool = False) -> None:
        self._lesson = lesson
        self._shared_only = shared_only
        self._with_lesson = LRUCache[tuple[Featurizer, ExampleIndex | None], ExampleIndex](_TENANTS_KEPT)

    def applied_to(self, index: ExampleIndex | None, featurizer: Featurizer, tenant: str) -> ExampleIndex | None:
        """Return what stands in for a tenant's index, which is left as it is."""
        if (lesson := self._lesson) is not None and _counts_for(tenant, lesson):
            key = featurizer, index
            index = self._with_lesson.get(key) or self._with_lesson.put(key, _taught(index, lesson, featurizer))
        if index is not None and self._shared_only:
            index = copy(index)
            index.is_shared_only = True
        return index


class _LoadedExamples(NamedTuple):
    examples: list[Example]
    vectors: Floats
    indexes: LRUCache[str, ExampleIndex]  # by tenant


class ExampleIndexCache:
    """Keeps an `ExampleIndex` in step with the examples in the state, which other processes change too."""

    def __init__(self, state: State, featurizer: Featurizer) -> None:
        self._state = state
        self._featurizer = featurizer
        self._vectors: dict[str, Floats] = {}
        self._loaded = _no_examples()
        self._version: object = None
        self._polled = -1, float("-inf")
        self._is_failing = False
        self._is_polling = False
        self._lock = forks.Lock()

    def current(self, tenant: str) -> ExampleIndex | None:
        """Return the index of a tenant's examples and of those taught for everyone, or None if there are none.

        If the state is down, the examples that were last read are used.
        """
        self._poll()
        examples, vectors, indexes = self._loaded
        if (index := indexes.get(tenant)) is None:
            rows = [at for at, example in enumerate(examples) if _counts_for(tenant, example)]
            index = indexes.put(tenant, ExampleIndex([examples[at] for at in rows], vectors[rows])) if rows else None
        return index

    def clear(self) -> None:
        """Forget all examples, so that they are read again."""
        with self._lock:
            self._loaded, self._vectors, self._version = _no_examples(), {}, None
            self._polled = -1, float("-inf")

    def _poll(self) -> None:
        changes, when = self._polled
        is_due = time.monotonic() > when + POLL_INTERVAL and not self._is_polling  # one thread polls at a time
        if changes != self._state.examples_version or is_due:
            with self._lock:
                polling = self._state.examples_version, time.monotonic()
                self._is_polling = True
                try:
                    self._refresh()
                    self._is_failing = False
                except StateError as error:
                    if not self._is_failing:
                        log.warning("Routing without what has been learned lately. %s", error)
                    self._is_failing = True
                finally:
                    self._is_polling = False
                self._polled = polling

    def _refresh(self) -> None:
        if self._state.exists and (version := self._state.stores.examples.version()) != self._version:
            examples = self._state.stores.examples.find()
            self._loaded = _LoadedExamples(examples, self._vectors_of(examples), LRUCache(_TENANTS_KEPT))
            self._version = version

    def _vectors_of(self, examples: list[Example]) -> Floats:
        """Vectors are stored with the examples and not in the cache, so that forgetting removes them too."""
        store, known = self._state.stores.examples, self._vectors
        encoder = f"intent {self._featurizer.encoder.identity}" if self._featurizer.encoder else ""
        wanted = {example.query for example in examples}
        if wanted - known.keys() and encoder:
            stored = store.vectors(encoder, wanted - known.keys())
            known |= {query: np.frombuffer(vector, np.float16).astype(np.float32) for query, vector in stored.items()}
        missing = list(wanted - known.keys())
        rounded = [vector.astype(np.float16) for vector in self._featurizer.intent_vectors(missing)]
        known |= {query: vector.astype(np.float32) for query, vector in zip(missing, rounded, strict=True)}
        if missing and encoder:
            store.save_vectors(encoder, {q: vector.tobytes() for q, vector in zip(missing, rounded, strict=True)})
        vectors = np.array([known[example.query] for example in examples])
        self._vectors = {example.query: row for example, row in zip(examples, vectors, strict=True)}
        return vectors


def _taught(index: ExampleIndex | None, lesson: Example, featurizer: Featurizer) -> ExampleIndex:
    vector = featurizer.intent_vectors([lesson.query])[0].astype(np.float16).astype(np.float32)  # as it is stored
    return index.with_lesson(lesson, vector) if index else ExampleIndex([lesson], vector[np.newaxis])


def _no_examples() -> _LoadedExamples:
    return _LoadedExamples([], np.zeros(0, np.float32), LRUCache(_TENANTS_KEPT))


def _counts_for(tenant: str, example: Example) -> bool:
    return (example.tenant or "") == tenant or (example.tenant is None and example.is_from_owner)


def _kernel(similarity: Floats) -> Floats:
    weights: Floats = np.maximum((similarity - _UNRELATED) / (1 - _UNRELATED), 0) ** 2
    return weights


def _nearest(similarity: Floats, among: NDArray[np.bool_], least: float) -> list[int]:
    positions = np.flatnonzero(among & (similarity > least))
    nearest: list[int] = positions[np.argsort(-similarity[positions], kind="stable")].tolist()
    return nearest
