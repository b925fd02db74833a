"""Decides whether a call may run, and whether a person must approve it first.

`Guard.authorize` is the only place that holds the sequence of checks. To add a check, write a `Rule` and list it in
`Guard.__init__`.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from agent_reach.background import in_daemon_thread
from agent_reach.catalog.definitions import full_definition
from agent_reach.catalog.fingerprint import has_fingerprint
from agent_reach.catalog.json import OPENAI_PREFIX, as_data
from agent_reach.catalog.outline import outline_of, words_of_path
from agent_reach.catalog.registry import Catalog
from agent_reach.catalog.signature import BadArguments
from agent_reach.catalog.tool import Tool, preferred_version, wire_name
from agent_reach.config import ReachConfig
from agent_reach.errors import ReachToolError, StateError, did_you_mean
from agent_reach.execution.ledger import Ledger, not_recorded
from agent_reach.guard.argument_errors import bad_arguments, field_name, fields_in
from agent_reach.guard.arguments import ArgumentValidator
from agent_reach.guard.context_data import require_context_data
from agent_reach.guard.loop_detection import LoopDetector
from agent_reach.guard.policies import Policies, may_need_approval
from agent_reach.guard.references import Substitution, may_refer, references_in, without_quotes
from agent_reach.state.records import ERASED, CallRecord
from agent_reach.state.state import State
from agent_reach.state.turns import TurnState
from agent_reach.text import compact_json, count_tokens, shorten
from agent_reach.types.call import Call, CallRejected, Outcome, Status
from agent_reach.types.context import Caller, Context
from agent_reach.types.references import Substituted, without_values

_OUTLINE_TOKENS = 800

log = logging.getLogger("agent_reach.guard")

SECONDS_TO_IMPORT = 60

_CHANGED = "{name} has changed since this call was made, or is set up differently here. Make the call again."
_REFERENCE_IN_EDIT = "Changed arguments cannot refer to a stored result. Give the value itself."

Rule = Callable[[Call], Awaitable[None]]
"""A check of a call whose tool is permitted and whose arguments are valid. It raises `CallRejected` to stop the call.

A rule may see one call several times: when it is made, when it is approved, when a worker takes it, and when a
framework asks in advance. So a rule must change nothing. `call.id` is set for a call that is already in the ledger.
"""


class Guard:
    """Validates and authorises calls.

    `is_down` tells whether a tool's circuit breaker is open. For an unknown name, the guard first awaits
    `wait_for_tool`, since an MCP server that is still starting may bring that tool.
    """

    def __init__(
        self,
        config: ReachConfig,
        catalog: Catalog,
        built_ins: Mapping[str, Tool],
        state: State,
        ledger: Ledger,
        is_down: Callable[[Tool], bool],
        wait_for_tool: Callable[[str], Awaitable[None]],
    ) -> None:
        self.loops = LoopDetector(state.turns, ledger, config.repeat_window)
        self._policies = Policies(config.default_timeout)
        self._rules: list[Rule] = [self.loops.check, require_context_data, self._policies.check]
        self._validator = ArgumentValidator(config)
        self._budget = config.context_budget_tokens
        self._code_mode = config.code_mode
        self._catalog = catalog
        self._built_ins = built_ins
        self._state = state
        self._is_down = is_down
        self._wait_for_tool = wait_for_tool

    async def authorize(self, name: str, arguments: object, caller: Caller, record: CallRecord | None = None) -> Call:
        """Return the call if its tool is permitted, its arguments are valid and it passes every rule.

        For a call that is checked again, `record` is its entry in the ledger, and the tool must not have changed since.
        References to stored results are substituted only in a new call. Raises `CallRejected`.
        """
        if record is not None and record.erased:
            raise CallRejected(Status.REFUSED, ERASED)
        tool = await self._resolve_tool(name, caller.context)
        if record is not None and not has_fingerprint(tool, record.fingerprint):
            raise CallRejected(Status.REFUSED, _CHANGED.format(name=tool.name))
        parsed = self._validator.parse(tool, arguments)
        written = arguments.written if isinstance(arguments, Substituted) else {}
        is_edited = record is not None and arguments is not record.arguments
        if record is not None:
            written = record.written
            if is_edited and references_in(parsed) - references_in(record.arguments):
                raise bad_arguments(tool, [_REFERENCE_IN_EDIT])
        elif tool.name not in self._built_ins and may_refer(parsed):
            parsed, written = await asyncio.to_thread(self._substitute, tool, parsed, written, caller)
        try:
            valid, note = await self._validate(tool, parsed, caller)
            call = Call(tool, valid, caller, note, id=record.id if record else None, written=written)
            for rule in self._rules:
                await rule(call)
        except CallRejected as rejection:
            if not written or is_edited:  # an approver may see the values
                raise
            text = without_values(without_quotes(rejection.text, written), parsed, written)
            raise CallRejected(rejection.status, text) from None
        return call

    async def needs_approval(self, call: Call) -> bool:
        """Whether a person must approve this call. Raises `CallRejected` if the state cannot say."""
        if callable(call.tool.needs_approval):  # which no "always" overrides
            return await self._policies.needs_approval(call)
        if not may_need_approval(call.tool):
            return False
        try:
            return not await asyncio.to_thread(self._is_approved_ahead, call)
        except StateError as error:
            raise not_recorded(call, error) from None

    def reject(self, name: str, arguments: object, caller: Caller, rejection: CallRejected) -> Outcome:
        """Record that a new call was stopped, and return what the model is told."""
        rejection = self.loops.record_rejection(caller.conversation_key, rejection)
        text = rejection.text + self._missing_definition(name, caller, rejection)
        tool = self._built_ins.get(name) or self._catalog.get(name)
        known_name = tool.name if tool else ""  # any other name is the model's own text, which must not become a label
        given = partial(as_data, dict(arguments) if isinstance(arguments, dict) else arguments)
        data = {"arguments": given, "text": text, "program": caller.position and caller.position.program}
        self._state.events.emit("refusal", caller.conversation_key, known_name, rejection.status.value, **data)
        return Outcome(rejection.status, text, name=name)

    def lookup_tool(self, name: str, context: Context) -> Tool:
        """Return the version of the named tool that this caller gets, without waiting. Raises `CallRejected`."""
        if not isinstance(name, str):
            raise TypeError(f"A tool is called by its name, not by {name!r}.")
        name, snapshot = self.plain_name(name), self._catalog.snapshot()
        if name in self._built_ins:
            return self._built_ins[name]
        if not (versions := snapshot.versions(name)):
            hint = self._suggestion(name, context) or " Use find_tools to look for one."
            raise CallRejected(Status.INVALID, f"There is no tool named {shorten(name, 100)!r}.{hint}")
        if (tool := preferred_version(versions, context, self._is_down)) is None:
            text = f"{name} is not permitted for this user. Do not try again; tell the user."
            raise CallRejected(Status.REFUSED, text)
        return tool

    def plain_name(self, name: str) -> str:
        """Return a name without the spaces or the prefix that a model may have put around it."""
        return name if self._catalog.snapshot().versions(name) else name.strip().removeprefix(OPENAI_PREFIX)

    async def validate_without_import(self, tool: Tool, arguments: object, caller: Caller) -> dict[str, Any]:
        """Return valid arguments for a call that is not about to run. Raises `CallRejected`."""
        if tool.handler is not None and tool.handler.schema_is_derived:
            return (await self._validate(tool, self._validator.parse(tool, arguments), caller))[0]
        return self._validator.validate(tool, arguments)[0]

    def _is_approved_ahead(self, call: Call) -> bool:
        stores, tool, caller = self._state.stores, call.tool, call.caller
        return stores.auto_approved.includes(tool, caller.tenant) or stores.user_approvals.includes(tool, caller)

    async def _resolve_tool(self, name: str, context: Context) -> Tool:
        if isinstance(name, str) and name not in self._built_ins and not self._catalog.snapshot().versions(name):
            await self._wait_for_tool(name)
        return self.lookup_tool(name, context)

    def _substitute(
        self, tool: Tool, parsed: dict[str, Any], written: dict[str, Any], caller: Caller
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments with the values of their references, and the parameters that had any. This blocks."""
        substitution = Substitution(self._state, caller.conversation_key, partial(self._validator.types_at, tool))
        try:
            arguments = substitution.apply(self._validator.by_parameter(tool, parsed), settled=written)
        except ReachToolError as error:
            raise bad_arguments(tool, [error.message]) from None
        except StateError as error:
            log.error("A reference in a call to %s could not be read. %s", tool.key, error)
            text = f"{tool.name} did not run: stored results are unavailable now. Tell the user."
            raise CallRejected(Status.REFUSED, text) from None
        return self._validator.parse(tool, arguments), written | arguments.written

    async def _validate(self, tool: Tool, parsed: dict[str, Any], caller: Caller) -> tuple[dict[str, Any], str]:
        arguments, note = self._validator.validate_parsed(tool, parsed)
        return await _checked_by_signature(tool, arguments, caller), note

    def _suggestion(self, name: str, context: Context) -> str:
        families = self._catalog.snapshot().families
        known = [each for each, family in families.items() if preferred_version(family, context, self._is_down)]
        prefixed = [repr(each) for each in known if each.endswith(f"__{name}")][:5]
        return f" Did you mean {' or '.join(prefixed)}?" if prefixed else did_you_mean(name, known)

    def _missing_definition(self, name: str, caller: Caller, rejection: CallRejected) -> str:
        """A model that had to guess at the arguments is given the definition, or the parts that it got wrong."""
        if rejection.status is not Status.INVALID:
            return ""
        try:
            tool = self.lookup_tool(name, caller.context)
        except CallRejected:
            return ""
        turn = self._state.turns.current(caller.conversation_key) if caller.conversation else TurnState()
        if tool.name in self._built_ins or wire_name(tool.name) in turn.defined | turn.still_defined:
            return ""
        definition = compact_json(full_definition(tool, returns=self._code_mode)["function"])
        if count_tokens(definition) <= self._budget:
            turn.defined.add(wire_name(tool.name))
            return f"\nIts definition: {definition}"
        outline = outline_of(tool)
        wrong = [part for path in fields_in(rejection.text) or [""] for part in outline.locate(words_of_path(path))]
        return f"\nFrom its definition:\n{outline.show(wrong, _OUTLINE_TOKENS)}"


async def _checked_by_signature(tool: Tool, arguments: dict[str, Any], caller: Caller) -> dict[str, Any]:
    """The function's own types know what a schema cannot say, such as which dates exist."""
    if (handler := tool.handler) is None:
        raise CallRejected(Status.FAILED, f"{tool.name} has no code to run: it is only a definition, with no handler.")
    if handler.is_remote:
        return arguments
    try:
        signature = handler.signature or await asyncio.wait_for(in_daemon_thread(handler.load), SECONDS_TO_IMPORT)
    except Exception:
        log.exception("The handler of %s, %s, cannot be loaded", tool.key, handler.reference)
        text = f"{tool.name} did not run: its code could not be loaded. Tell the user."
        raise CallRejected(Status.FAILED, text) from None
    if handler.providers and handler.providers.problem:
        raise CallRejected(Status.FAILED, f"{tool.name} cannot run. Tell the user. {handler.providers.problem}")
    if not handler.schema_is_derived:  # the model was told the definition's defaults, not the function's
        stated = {name: value for name, value in tool.defaults.items() if value is not None}
        arguments = {name: value for name, value in stated.items() if name in signature.parameters} | arguments
    try:
        signature.bind(arguments, caller)
    except BadArguments as error:
        raise bad_arguments(tool, [f"{field_name(path)} {problem}." for path, problem in error.problems]) from None
    except ReachToolError as error:
        raise CallRejected(Status.INVALID, error.message) from None
    except (Exception, SystemExit):
        log.exception("A validator of %s failed", tool.key)
        text = f"{tool.name} did not run: checking its arguments failed. Tell the user."
        raise CallRejected(Status.FAILED, text) from None
    return arguments
