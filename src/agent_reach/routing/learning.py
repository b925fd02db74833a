"""Learns examples for routing from what is taught and from successful calls, and reports hits and misses."""

import asyncio
import logging

from agent_reach.catalog.registry import Catalog
from agent_reach.catalog.tool import Tool, wire_name
from agent_reach.config import ReachConfig
from agent_reach.errors import DefinitionError, StateError, did_you_mean
from agent_reach.lru import LRUCache
from agent_reach.state.events.known_secrets import SecretsByConversation
from agent_reach.state.records import Example, ExampleSource
from agent_reach.state.state import State
from agent_reach.text import encodable
from agent_reach.types.call import Call, Outcome, Status
from agent_reach.types.context import ConversationKey

log = logging.getLogger("agent_reach.routing")

MAX_CHARACTERS = 2000

_CONVERSATIONS_KEPT = 1000
_EXAMPLES_KEPT = 20


class Learner:
    """Adds examples to the state, lists them and removes them."""

    def __init__(self, config: ReachConfig, catalog: Catalog, state: State) -> None:
        self._mode = config.learning
        self._keeps_text = config.keep_text
        self._catalog = catalog
        self._state = state
        self._lately_learned = LRUCache[ConversationKey, list[Example]](_CONVERSATIONS_KEPT)
        state.events.on_secrets.append(self._forget_secrets)
        state.on_erase.append(lambda matches: self._lately_learned.remove_if(lambda key, _: matches(key)))

    def teach(self, query: str, tool_name: str, key: ConversationKey) -> None:
        """Store an example for a user, or else for a tenant, or else for everyone. Raises `DefinitionError`."""
        lesson = self.lesson(query, tool_name, key)
        if self._mode != "off":
            self._add(lesson)

    def lesson(self, query: str, tool_name: str, key: ConversationKey) -> Example:
        """Return the example that `teach` would store. Raises `DefinitionError`."""
        if tool_name not in self._catalog:
            raise DefinitionError(f"There is no tool named {tool_name!r}.{did_you_mean(tool_name, self._catalog)}")
        if not 0 < len(query.strip()) <= MAX_CHARACTERS:
            raise DefinitionError(f"A request to learn from has 1 to {MAX_CHARACTERS:,} characters.")
        return _example(query, self._catalog[tool_name].name, key, "taught")

    def record_hit_or_miss(self, call: Call) -> None:
        """Report a hit or a miss, once for each tool in a turn.

        With no conversation, as behind the gateway, the first search stands for the request, and this call ends it.
        """
        conversation_key, tool = call.caller.conversation_key, call.tool
        if tool.asynchronous:  # its own event comes after the reply, and perhaps in another process
            self._state.events.remember_secrets(conversation_key, call.arguments)
        turn = self._state.turns.current(conversation_key)
        is_built_in = tool.name in self._catalog.built_in_names
        if (listing := turn.listing) is None or is_built_in or tool.name in listing.counted:
            return
        listing.counted.add(tool.name)
        if not conversation_key.conversation:  # nothing says that a further call is for the same request
            turn.listing, turn.answered = None, (tool.name, listing)
        if wire_name(tool.name) in listing.listed:
            self._state.events.emit("hit", conversation_key, tool.name)
        elif conversation_key.conversation or tool.name in listing.later:
            # A word of the tool that came first would only make the two harder to tell apart.
            request, tools = listing.request, [tool, *listing.routed[:1]]
            shown = [each.name for each in listing.routed]
            self._state.events.remember_secrets(conversation_key, call.arguments)
            self._state.events.emit(
                "miss",
                conversation_key,
                tool.name,
                query=request,
                shown=shown,
                scopes=listing.scopes,
                words=lambda: _lacking_words(request, tools),
            )

    async def learn_from(self, call: Call, outcome: Outcome) -> None:
        """Store what a successful call teaches. It has run, so a state that cannot be written only gives a warning."""
        if outcome.status in (Status.OK, Status.STARTED) and (example := self._example_from(call)):
            try:
                await asyncio.to_thread(self._add_unless_secret, example, call)
            except StateError as error:
                log.warning("Could not learn from a call. %s", error)

    def _example_from(self, call: Call) -> Example | None:
        """What a call that succeeded teaches, if anything. A follow-up means nothing without the turns before it."""
        conversation_key, name = call.caller.conversation_key, call.tool.name
        if self._mode == "off" or not self._keeps_text or name not in self._catalog:
            return None
        if not conversation_key.conversation:
            return self._example_from_searches(name, conversation_key)
        turn = self._state.turns.current(conversation_key)
        if not turn.is_standalone or name in turn.carried or not 0 < len(turn.request.strip()) <= MAX_CHARACTERS:
            return None
        is_from_directory = turn.uses_directory and turn.listing and wire_name(name) not in turn.listing.listed
        is_miss = name not in turn.shown and (name in turn.found or is_from_directory)
        if not (is_miss or self._mode == "all"):
            return None
        return _example(turn.request, name, conversation_key, "miss" if is_miss else "call")

    def _example_from_searches(self, name: str, key: ConversationKey) -> Example | None:
        """The first search is learned for a tool that only a later one found, unless it asked for names or a group."""
        turn = self._state.turns.current(key)
        if turn.answered is None or turn.answered[0] != name:
            return None
        listing, turn.answered = turn.answered[1], None
        is_hit = wire_name(name) in listing.listed
        is_learned = self._mode == "all" if is_hit else name in listing.later
        if not (is_learned and listing.is_by_meaning and 0 < len(listing.request.strip()) <= MAX_CHARACTERS):
            return None
        return _example(listing.request, name, key, "call" if is_hit else "miss")

    def learned(self, tool_name: str | None, user: str | None, query: str | None, tenant: str | None) -> list[Example]:
        """The examples that match. A filter that is None matches all."""
        self._state.events.flush_secrets()
        return (
            self._state.stores.examples.find(**_filters(tool_name, user, query, tenant)) if self._state.exists else []
        )

    def forget(self, tool_name: str | None, user: str | None, query: str | None, tenant: str | None) -> int:
        """Remove the examples that match, and return how many they were."""
        count = (
            self._state.stores.examples.remove(**_filters(tool_name, user, query, tenant)) if self._state.exists else 0
        )
        self._state.examples_version += 1
        return count

    def _add_unless_secret(self, example: Example, call: Call) -> None:
        key = call.caller.conversation_key
        self._state.events.remember_secrets(key, call.arguments)
        if self._state.events.contains_secret(key, example.query):
            return
        self._lately_learned.put(key, [*(self._lately_learned.get(key) or []), example][-_EXAMPLES_KEPT:])
        self._add(example, key.conversation)
        if self._state.events.contains_secret(key, example.query):  # another call has revealed it meanwhile
            self.forget(example.tool, key.user, example.query, key.tenant)

    def _forget_secrets(self, secrets: SecretsByConversation) -> None:
        """A request may be learned from one call, before another shows that it contains a secret."""
        from agent_reach.masking import KnownSecretMasker

        for key, found in secrets.items():
            for example in self._lately_learned.get(key) or []:
                if KnownSecretMasker(found).data(example.query) != example.query:
                    self.forget(example.tool, key.user, example.query, key.tenant)

    def _add(self, example: Example, conversation: str = "") -> None:
        self._state.stores.examples.add(example, conversation)
        self._state.examples_version += 1


def _example(query: str, tool: str, key: ConversationKey, source: ExampleSource) -> Example:
    return Example(normalise(query), tool, key.user or None, source, tenant=key.tenant or None)


def _filters(tool: str | None, user: str | None, query: str | None, tenant: str | None) -> dict[str, str | None]:
    return {"tool": tool, "user_id": user, "query": query and normalise(query), "tenant": tenant}


def normalise(query: str) -> str:
    """Return a request as an example keeps it."""
    return encodable(" ".join(query.replace("\0", " ").split()))


def _lacking_words(request: str, tools: list[Tool]) -> list[str]:
    from agent_reach.routing.documents import texts_of
    from agent_reach.routing.keywords import lacking_words

    return lacking_words(request, " ".join(texts_of(tool).everything for tool in tools))
