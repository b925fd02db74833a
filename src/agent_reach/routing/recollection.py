"""Keeps an `Experience` in step with the examples in the state, which other processes change too."""

import logging
import threading
import time

import numpy as np

from agent_reach.errors import StateError
from agent_reach.routing.encoders.encoder import Floats
from agent_reach.routing.experience import Experience
from agent_reach.routing.reader import Reader, likeness_vector
from agent_reach.state.example import Example
from agent_reach.state.state import State

log = logging.getLogger("agent_reach.routing")

SECONDS_BETWEEN_LOOKS = 2.0


class Recollection:
    def __init__(self, state: State, reader: Reader) -> None:
        self._state = state
        self._reader = reader
        self._vectors: dict[str, Floats] = {}
        self._experience: Experience | None = None
        self._version: object = None
        self._looked = -1, float("-inf")
        self._is_failing = False
        self._lock = threading.Lock()

    def current(self) -> Experience | None:
        """None while there is nothing to go by. A state that cannot be read does not stop routing."""
        changes, when = self._looked
        is_due = time.monotonic() > when + SECONDS_BETWEEN_LOOKS and not self._lock.locked()  # one waits, at most
        if changes != self._state.lessons or is_due:
            with self._lock:
                looking = self._state.lessons, time.monotonic()
                try:
                    self._refresh()
                    self._is_failing = False
                except StateError as error:
                    if not self._is_failing:
                        log.warning("Routing without what has been learned lately. %s", error)
                    self._is_failing = True
                self._looked = looking
        return self._experience

    def _refresh(self) -> None:
        if self._state.exists and (version := self._state.stores.examples.version()) != self._version:
            examples = self._state.stores.examples.find()
            self._experience = Experience(examples, self._vectors_of(examples)) if examples else None
            self._version = version

    def _vectors_of(self, examples: list[Example]) -> Floats:
        """They are kept with the examples and not in the cache, so that forgetting removes them too."""
        store, known = self._state.stores.examples, self._vectors
        encoder = self._reader.encoder.identity if self._reader.encoder else ""
        wanted = {example.query for example in examples}
        if wanted - known.keys() and encoder:
            stored = store.vectors(encoder, wanted - known.keys())
            known |= {query: np.frombuffer(vector, np.float16).astype(np.float32) for query, vector in stored.items()}
        missing = list(wanted - known.keys())
        rounded = [likeness_vector(passage).astype(np.float16) for passage in self._reader.read(missing)]
        known |= {query: vector.astype(np.float32) for query, vector in zip(missing, rounded, strict=True)}
        if missing and encoder:
            store.keep_vectors(encoder, {q: vector.tobytes() for q, vector in zip(missing, rounded, strict=True)})
        vectors = np.array([known[example.query] for example in examples])
        self._vectors = {example.query: row for example, row in zip(examples, vectors, strict=True)}
        return vectors
