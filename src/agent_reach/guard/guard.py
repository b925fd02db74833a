"""Turns a name and raw arguments into a call that may run, or stops it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from agent_reach.background import in_daemon_thread
from agent_reach.catalog.access import preferred
from agent_reach.catalog.call import Call
from agent_reach.catalog.context import Caller, Context, Owner
from agent_reach.catalog.outcome import Outcome, Status, Stop
from agent_reach.catalog.parsing import Unreadable, parse_arguments
from agent_reach.catalog.portable import wire_name
from agent_reach.catalog.registry import Catalog
from agent_reach.catalog.signature import BadArguments
from agent_reach.catalog.tokens import compact_json, count_tokens, shorten
from agent_reach.catalog.tool import Tool
from agent_reach.catalog.wire import full_definition
from agent_reach.config import ReachConfig
from agent_reach.errors import ReachToolError, did_you_mean
from agent_reach.guard.arguments import ArgumentCheck, bad_arguments
from agent_reach.guard.problems import field_name
from agent_reach.guard.repeats import Repeats
from agent_reach.state.state import State
from agent_reach.state.turns import Turn

log = logging.getLogger("agent_reach.guard")

SECONDS_TO_IMPORT = 60


class Guard:
    """`is_down` tells whether a tool's breaker is open. `account_for` may yet bring a missing tool, or raise `Stop`."""

    def __init__(
        self,
        config: ReachConfig,
        catalog: Catalog,
        built_ins: Mapping[str, Tool],
        state: State,
        is_down: Callable[[Tool], bool],
        account_for: Callable[[str], Awaitable[None]],
    ) -> None:
        self.repeats = Repeats(state.turns, config.repeat_window)
        self._journal = state.journal
        self._turns = state.turns
        self._budget = config.context_budget_tokens
        self._arguments = ArgumentCheck(config)
        self._catalog = catalog
        self._built_ins = built_ins
        self._is_down = is_down
        self._account_for = account_for

    async def admit(self, name: str, arguments: object, caller: Caller) -> Call:
        """The call, if its tool is permitted, its arguments are valid and it is no loop. Raises `Stop`."""
        tool = None
        try:
            call = await self.check(tool := await self.find(name, caller.context), arguments, caller)
        except Stop as stop:
            raise self._with_definition(self.repeats.note_rejected(caller.owner, stop), tool, caller.owner) from None
        self.repeats.check(call)
        return call

    def refusal(self, name: str, arguments: object, caller: Caller, stop: Stop) -> Outcome:
        """An event names only a tool that exists: any other name is the model's text."""
        tool = self._built_ins.get(name) or self._catalog.get(name)
        given = partial(_as_data, dict(arguments) if isinstance(arguments, dict) else arguments)
        self._journal.note(
            "refusal", caller.owner, tool.name if tool else "", stop.status.value, arguments=given, text=stop.text
        )
        return Outcome(stop.status, stop.text, name=name)

    async def find(self, name: str, context: Context) -> Tool:
        if isinstance(name, str) and name not in self._built_ins and not self._catalog.snapshot().versions(name):
            await self._account_for(name)
        return self.choose(name, context)

    def choose(self, name: str, context: Context) -> Tool:
        if not isinstance(name, str):
            raise TypeError(f"A tool is called by its name, not by {name!r}.")
        snapshot = self._catalog.snapshot()
        if not snapshot.versions(name):
            name = name.strip().removeprefix("functions.")  # OpenAI's models see their tools under this prefix
        if name in self._built_ins:
            return self._built_ins[name]
        if not (versions := snapshot.versions(name)):
            known = [each for each, family in snapshot.families.items() if preferred(family, context, self._is_down)]
            prefixed = [repr(each) for each in known if each.endswith(f"__{name}")][:5]
            hint = f" Did you mean {' or '.join(prefixed)}?" if prefixed else did_you_mean(name, known)
            hint = hint or " Use find_tools to look for one."
            raise Stop(Status.INVALID, f"There is no tool named {shorten(name, 100)!r}.{hint}")
        if (tool := preferred(versions, context, self._is_down)) is None:
            raise Stop(Status.REFUSED, f"{name} is not permitted for this user. Do not try again; tell the user.")
        return tool

    async def check(self, tool: Tool, given: object, caller: Caller) -> Call:
        arguments, note = self._arguments.check(tool, given)
        return Call(tool, await _fitted_to_code(tool, arguments, caller), caller, note)

    async def vet(self, tool: Tool, given: object, caller: Caller) -> dict[str, Any]:
        """Valid arguments for a call that is not about to run, so its code is not imported for it. Raises `Stop`."""
        if tool.handler is not None and tool.handler.schema_is_derived:
            return (await self.check(tool, given, caller)).arguments
        return self._arguments.check(tool, given)[0]

    def _with_definition(self, stop: Stop, tool: Tool | None, owner: Owner) -> Stop:
        """A model that has guessed at a tool's arguments from the directory is given the whole definition."""
        if tool is None or stop.status is not Status.INVALID or tool.name in self._built_ins:
            return stop
        turn = self._turns.current(owner) if owner.conversation else Turn()
        if wire_name(tool.name) in turn.defined | turn.held:
            return stop
        definition = compact_json(full_definition(tool)["function"])
        if count_tokens(definition) > self._budget:
            return stop
        turn.defined.add(wire_name(tool.name))
        return Stop(stop.status, f"{stop.text}\nIts definition: {definition}")


def _as_data(arguments: object) -> object:
    try:
        return parse_arguments(arguments)
    except Unreadable:
        return arguments if isinstance(arguments, str) else None


async def _fitted_to_code(tool: Tool, arguments: dict[str, Any], caller: Caller) -> dict[str, Any]:
    """The function's own types know what a schema cannot say, such as which dates exist."""
    if tool.handler is None:
        raise Stop(Status.FAILED, f"{tool.name} has no code to run: it is only a definition, with no handler.")
    if tool.handler.is_foreign:
        return arguments
    try:
        if not tool.handler.loaded:
            await asyncio.wait_for(in_daemon_thread(tool.handler.load), SECONDS_TO_IMPORT)
    except Exception:
        log.exception("The handler of %s, %s, cannot be loaded", tool.key, tool.handler.reference)
        raise Stop(Status.FAILED, f"{tool.name} did not run: its code could not be loaded. Tell the user.") from None
    signature = tool.handler.load()
    if not tool.handler.schema_is_derived:  # the model was told the definition's defaults, not the function's
        stated = {name: value for name, value in tool.defaults.items() if value is not None}
        arguments = {name: value for name, value in stated.items() if name in signature.parameters} | arguments
    try:
        signature.bind(arguments, caller)
        return arguments
    except BadArguments as error:
        raise bad_arguments(tool, [f"{field_name(path)} {problem}." for path, problem in error.problems]) from None
    except ReachToolError as error:
        raise Stop(Status.INVALID, error.message) from None
    except Exception:
        log.exception("A validator of %s failed", tool.key)
        raise Stop(Status.FAILED, f"{tool.name} did not run: checking its arguments failed. Tell the user.") from None
