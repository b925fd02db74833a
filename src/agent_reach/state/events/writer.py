"""Buffers events and writes them from a background thread, so that calls do not wait. Emitting never raises."""

import atexit
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from agent_reach import forks
from agent_reach.config import ReachConfig, secrets_of
from agent_reach.errors import StateError
from agent_reach.state.events.known_secrets import KnownSecrets, SecretsByConversation
from agent_reach.types.context import ConversationKey, KeyMatcher

if TYPE_CHECKING:
    from agent_reach.masking import KnownSecretMasker

log = logging.getLogger("agent_reach.state")

EventKind = Literal[
    "route", "search", "hit", "miss", "call", "retry", "refusal", "approval", "job", "unknown", "lost", "reply", "error"
]

# The fields of `data` that hold what a user, a model or a tool said.
TEXT_FIELDS = ("query", "text", "words", "arguments")

MAX_UNWRITTEN = 100_000
MAX_HELD_SIZE = 50_000_000  # of the texts of all unwritten events, as `_size_of` counts

_MAX_RAW_SIZE = 20_000  # a larger event does not wait to be shortened
_MAX_SIZE_COUNTED = 50_000  # more than any event has once it is shortened
_SIZE_OF_A_VALUE = 60
_MAX_SECRETS_FROM_A_RESULT = 10  # so that a list of tokens does not push out the user's password
_BATCH_SIZE = 1000
_SECONDS_BETWEEN_WRITES = 0.5
_SECONDS_BETWEEN_INDEXING_STEPS = 0.02  # in which other writers get their turn


class Event(NamedTuple):
    """A record of something that happened, such as a route, a call or an approval.

    The callbacks of `Reach.on` receive these. Detected secrets are masked, and each text is cut to 2,000 characters.
    """

    at: float
    """When it happened, in seconds since the Unix epoch."""
    kind: EventKind
    """What happened, such as `route`, `call`, `approval`, `reply` or `error`. All kinds are listed in docs/stats.md."""
    user: str
    """The caller's user, or an empty string."""
    conversation: str
    """The conversation's id, or an empty string."""
    tenant: str
    """The caller's tenant, or an empty string."""
    tool: str
    """The tool's name, or an empty string. For a route, it is the first tool shown."""
    status: str
    """How the call, approval, job or reply stands or ended. It is empty for a route, search, hit or miss."""
    data: dict[str, Any]
    """The details, whose keys depend on `kind` and are listed in docs/stats.md.

    Keys with no value are left out. With `keep_text=False`, so are `query`, `text`, `words` and `arguments`.
    """


def key_of(event: Event) -> ConversationKey:
    """Return the conversation that an event belongs to."""
    return ConversationKey(event.user, event.conversation, event.tenant)


class _MaskedEvent(Event):
    """An event that was masked and shortened when it was emitted."""

    __slots__ = ()


class EventWriter:
    """Masks events, passes them to listeners, and writes them to the state in batches.

    The callbacks in `on_emit` get each event at once, for `as_stored`, and must not block. Those in `listeners` get it
    later, as it will be stored. `lost` counts the events that were dropped. `secrets` are masked wherever they appear.

    A secret that one event reveals is masked in the other events of its conversation too. The callbacks in `on_secrets`
    remove it from what is already in the state. If one raises `StateError`, all are called again later.

    Between writes, the thread calls `index_more` for as long as that returns True.

    With `is_lazy`, which is for a state in memory, nothing is written until a batch is full or somebody reads.
    """

    def __init__(self, config: ReachConfig, write: Callable[[Sequence[Event]], None], *, is_lazy: bool) -> None:
        self.listeners: list[Callable[[Event], None]] = []
        self.on_emit: list[Callable[[Event], None]] = []
        self.on_secrets: list[Callable[[SecretsByConversation], None]] = []
        self.index_more: Callable[[], bool] = lambda: False
        self.lost = 0
        self.is_failing = False
        self.secrets = secrets_of(config)
        self._config = config
        self._write = write
        self._is_lazy = is_lazy
        self._known = KnownSecrets()
        self._reset()
        forks.after_fork(self._reset)

    def emit(
        self, kind: EventKind, conversation_key: ConversationKey, tool: str = "", status: str = "", **data: Any
    ) -> None:
        """Queue an event. A value of `data` that is slow to compute may be a function, which is called later.

        Such a function must hold nothing large, except as the arguments of a `partial`, where they can be measured.
        """
        forks.notice_fork()
        event = Event(time.time(), kind, *conversation_key, tool, status, data)
        # Masking is left to the background thread, unless the raw event would hold too much memory until then.
        if (size := _size_of(event)) > _MAX_RAW_SIZE or self._held_size > MAX_HELD_SIZE // 2:
            if (masked := self._masked_or_lost(event)) is None:
                return
            event, size = _MaskedEvent(*masked), _size_of(masked)
        for callback in self.on_emit:
            callback(event)
        if len(self._emitted) >= MAX_UNWRITTEN:
            self.lost += 1
            return
        self._emitted.append(event if self._held_size <= MAX_HELD_SIZE else _without_text(event))
        self._count_held(size)
        if self._writer is None and (not self._is_lazy or len(self._emitted) + len(self._ready) >= _BATCH_SIZE):
            self._start_writer()

    def prepare(self) -> None:
        """Mask the emitted events and pass them to the listeners. This never waits for the state."""
        with self._preparing:
            # All are masked before any is passed on, since a later one may reveal a secret in an earlier one.
            masked = [self._masked_or_lost(self._emitted.popleft()) for _ in range(len(self._emitted))]
            for event in filter(None, masked):
                self._pass_on(event)

    def flush(self) -> None:
        """Write all events emitted so far. If the state is down, they stay buffered."""
        with self._writing:
            size = self._held_size
            self.prepare()
            try:
                # The number of batches is fixed, so that a steady stream of events cannot keep this going.
                for _ in range(0, len(self._batch) + len(self._ready) + _BATCH_SIZE, _BATCH_SIZE):
                    self._write_batch()
                self._held_size -= size
            except StateError as error:
                if not self.is_failing:
                    log.warning("Events are held back until they can be recorded. %s", error)
                self.is_failing = True

    def start_indexing(self) -> None:
        """Have the background thread index the stored events, even if no new ones are emitted."""
        if self._writer is None:
            self._start_writer()

    def close(self) -> None:
        """Stop the background thread and write the remaining events. A lazy writer discards them instead."""
        forks.notice_fork()
        atexit.unregister(self.close)
        self._closing.set()
        if (writer := self._writer) is not None:
            writer.join()
        self._closing.clear()
        if self._is_lazy:
            self._emitted.clear()
            self._ready.clear()
            self._held_size = 0
        else:
            self.flush()

    def as_stored(self, event: Event) -> Event:
        """Return an event as it is kept and shown: with its lazy values worked out, and its text masked or left out."""
        self.prepare()  # the events before it may have revealed a secret
        return self._masked(event)

    def mask(self, conversation_key: ConversationKey, data: dict[str, Any]) -> dict[str, Any]:
        """Return data as an event would keep it. This waits for no other event, so a transaction may call it."""
        masked = self._masked_or_lost(Event(0.0, "call", *conversation_key, "", "", data))
        return masked.data if masked else {}

    def mask_again(self, conversation_key: ConversationKey, data: dict[str, Any]) -> dict[str, Any]:
        """Return masked data without the secrets that its conversation has revealed by now."""
        return self.as_stored(_MaskedEvent(0.0, "call", *conversation_key, "", "", data)).data

    def remember_secrets(self, conversation_key: ConversationKey, arguments: dict[str, Any]) -> None:
        """Mask the secrets among a call's arguments in its conversation, without waiting for the call's own event."""
        self.mask(conversation_key, {"arguments": arguments})

    def contains_secret(self, conversation_key: ConversationKey, text: str) -> bool:
        """Whether a text has what looks like a secret, or a secret that its conversation has revealed so far."""
        from agent_reach.masking import Masker

        self.prepare()
        return Masker([*self.secrets, *self._known.of(conversation_key)], None).masked(text) != text

    def forget_secrets(self, matches: KeyMatcher) -> None:
        """Forget the secrets that the matching conversations have revealed."""
        self._known.forget(matches)

    def flush_secrets(self) -> None:
        """Remove the secrets that have been revealed so far from the state. With none, this does not wait for it."""
        self.prepare()
        if self._known.new():
            self.flush()

    def _reset(self) -> None:
        """After a fork, the events that were waiting are the parent's to write."""
        self._emitted: deque[Event] = deque()
        self._held_size = 0  # of the events that were emitted since the last successful flush
        self._ready: deque[Event] = deque()  # masked, and waiting to be written
        self._batch: list[Event] = []  # being written, or to be tried again
        self._writer: threading.Thread | None = None
        self._starting = forks.Lock()
        self._preparing = forks.Lock()
        self._writing = forks.Lock()
        self._closing: threading.Event = threading.Event()

    def _start_writer(self) -> None:
        if forks.may_fork_unannounced():  # so no thread may be in the middle of a write
            self.flush()
            return
        with self._starting:
            if self._writer is None:
                atexit.register(self.close)
                # A child of multiprocessing ends without running `atexit`, but waits for threads that are not daemons.
                is_daemon = not forks.is_forked()
                writer = threading.Thread(target=self._write_loop, name="agent-reach-events", daemon=is_daemon)
                writer.start()
                self._writer = writer

    def _write_loop(self) -> None:
        """The thread ends when there is nothing to write, so that it does not keep an unused `Reach` alive."""
        is_indexing = True
        while not self._closing.wait(_SECONDS_BETWEEN_WRITES):
            if self._emitted or self._ready or self._batch:
                self.flush()
            elif not is_indexing:
                break
            is_indexing = self._index_for_a_while()
            if not threading.main_thread().is_alive() and (self.is_failing or not self._emitted):
                break
        with self._starting:
            atexit.unregister(self.close)
            self._writer = None
        if self._emitted and not (self._closing.is_set() or self._is_lazy) and threading.main_thread().is_alive():
            self._start_writer()

    def _index_for_a_while(self) -> bool:
        """Index until the next write is due, and return whether events are left."""
        deadline = time.monotonic() + _SECONDS_BETWEEN_WRITES
        try:
            while not self.is_failing and self.index_more():
                if self._closing.wait(_SECONDS_BETWEEN_INDEXING_STEPS) or time.monotonic() > deadline:
                    return True
        except StateError as error:  # it is tried again after the next write
            log.debug("Events cannot be indexed now. %s", error)
        except Exception:  # the thread must go on writing
            log.exception("Events cannot be indexed")
        return False

    def _write_batch(self) -> None:
        with self._preparing:
            self._batch = self._batch or [self._ready.popleft() for _ in range(min(_BATCH_SIZE, len(self._ready)))]
        if self._batch:
            try:
                self._mask_earlier_events()
                if self._config.max_events:
                    self._write(self._batch)
            except StateError:
                raise
            except Exception:  # retrying this batch would hold up all later events
                log.exception("%d events cannot be recorded", len(self._batch))
                self.lost += len(self._batch)
            self._batch = []
            self.is_failing = False

    def _count_held(self, size: int) -> None:
        if self._held_size <= MAX_HELD_SIZE < self._held_size + size:
            log.warning("Too many events are held back. Further ones are recorded without their texts.")
        self._held_size += size

    def _masked_or_lost(self, event: Event) -> Event | None:
        try:
            with forks.Lock():  # a child would wait for ever for an import that a fork has interrupted
                return self._masked(event)
        except Exception:
            log.exception("An event of the kind %s cannot be recorded", event.kind)
            self.lost += 1
            return None

    def _masked(self, event: Event) -> Event:
        """Work out an event's lazy values, mask and shorten its texts, and remember the secrets in them."""
        from agent_reach.masking import KnownSecretMasker, Masker
        from agent_reach.secret_phrases import is_plain_word

        if isinstance(event, _MaskedEvent):
            return self._masked_again(event)
        key = key_of(event)
        wanted = (event if self._config.keep_text else _without_text(event)).data
        data = {name: value() if callable(value) else value for name, value in wanted.items()}
        masker = Masker([*self.secrets, *self._known.of(key)], data.get("arguments"))
        data |= {name: masker.data(data[name]) for name in ("query", "arguments") if name in data}
        given = list(masker.found)
        data |= {"text": masker.data(data.get("text"))}
        event = event._replace(data={name: value for name, value in data.items() if value is not None})
        if masker.found:
            # A result may have any word under such a name, as in {"token": "USDT"}.
            returned = [secret for secret in masker.found[len(given) :] if not is_plain_word(secret)]
            self._known.add(key, returned[:_MAX_SECRETS_FROM_A_RESULT] + given)
        # A secret that has a label in one place may stand alone in another.
        return masked_again(event, KnownSecretMasker(masker.found)) if masker.found or "words" in data else event

    def _masked_again(self, event: Event) -> Event:
        from agent_reach.masking import KnownSecretMasker

        return masked_again(event, KnownSecretMasker(self._known.of(key_of(event))))

    def _pass_on(self, event: Event) -> None:
        try:
            for listener in self.listeners:
                listener(self._masked_again(event))
        except Exception:
            log.exception("An event of the kind %s cannot be recorded", event.kind)
            self.lost += 1
            return
        if len(self._batch) + len(self._ready) >= MAX_UNWRITTEN:
            self.lost += 1
        else:
            self._ready.append(event)

    def _mask_earlier_events(self) -> None:
        """Mask new secrets in the events that were masked before they were known, whether written or not."""
        from agent_reach.masking import KnownSecretMasker

        if not (new := self._known.new()):
            return
        for callback in self.on_secrets:
            try:
                callback(new)
            except StateError:
                raise
            except Exception:  # it would fail again, and must not hold up the events
                log.exception("A secret cannot be removed from the state")
        maskers = {key: KnownSecretMasker(secrets) for key, secrets in new.items()}

        def masked(event: Event) -> Event:
            masker = maskers.get(key_of(event))
            return masked_again(event, masker) if masker else event

        with self._preparing:
            self._batch, self._ready = list(map(masked, self._batch)), deque(map(masked, self._ready))
        self._known.mark_masked(new)


def _size_of(event: Event) -> int:
    """Estimate the memory that an event's texts take, in characters. It stops early for a very large event."""
    size = 0
    values = [event.data[name] for name in TEXT_FIELDS if name in event.data]
    for value in values:
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, (dict, list, tuple)):
            size += _SIZE_OF_A_VALUE * len(value)
            if size <= _MAX_SIZE_COUNTED:
                values += [*value, *value.values()] if isinstance(value, dict) else value
        elif isinstance(value, partial):
            values += value.args
        elif not (value is None or isinstance(value, (int, float)) or callable(value)):
            return _MAX_SIZE_COUNTED  # it may hold anything
    return size


def _without_text(event: Event) -> Event:
    """Return an event without what a user, a model or a tool said. It still counts for all figures."""
    return event._replace(data={name: value for name, value in event.data.items() if name not in TEXT_FIELDS})


def masked_again(event: Event, masker: "KnownSecretMasker") -> Event:
    """Return a copy of a masked event, with further secrets masked."""
    from agent_reach.masking import MASK
    from agent_reach.secret_phrases import without_labels

    data = event.data | {name: masker.data(event.data[name]) for name in TEXT_FIELDS if name in event.data}
    if "words" in data:  # a word may be part of a secret, which no pattern would match
        plain = without_labels(data["query"], MASK).lower()
        data["words"] = [word for word in data["words"] if word in plain]
    return Event(*event[:-1], data)
