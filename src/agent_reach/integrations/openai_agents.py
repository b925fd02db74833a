"""The adapter for OpenAI Agents, which changes an agent in place."""

import asyncio
import json
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from typing_extensions import override

from agent_reach.catalog.json import as_data, as_text
from agent_reach.errors import DefinitionError, needing_extra
from agent_reach.integrations._adapter import CALL_DIRECTLY, AdapterConfig, AdapterStep, Approved, Function
from agent_reach.reach import Reach
from agent_reach.sources.framework_tools import FrameworkResult, FrameworkTool
from agent_reach.types.call import Call
from agent_reach.types.context import Context
from agent_reach.types.references import PREFIX

with needing_extra("openai-agents", "agent_reach.integrations.openai_agents"):
    from agents import Agent, FunctionTool, ItemHelpers, RunContextWrapper, Tool
    from agents._tool_invocation import tool_invocation_approval_scope
    from agents.agent_tool_state import get_agent_tool_state_scope, peek_agent_tool_run_result
    from agents.tool import maybe_invoke_function_tool_failure_error_function, set_function_tool_failure_error_function
    from agents.tool_context import ToolContext
    from agents.util._approvals import evaluate_function_tool_approval

__all__ = ["use_reach"]

_Run = RunContextWrapper[Any]

# The SDK shows an approver only the model's own arguments.
_WRITE_OUT = (
    "{name} did not run: a person must approve it, and could not see what a reference holds. Write the value out."
)
_EMPTY_DEFINITION = {"description": "", "parameters": {"type": "object", "properties": {}}}

# A run has no id of its own, and a handoff takes it from one agent to the next.
_RUN_IDS: WeakKeyDictionary[_Run, str] = WeakKeyDictionary()


def use_reach(
    agent: Agent[Any],
    reach: Reach,
    tools: Sequence[Tool] = (),
    *,
    context: Callable[[_Run], Context | None] | None = None,
    conversation: Callable[[_Run], str | None] | None = None,
) -> None:
    """Make an OpenAI Agents agent offer the routed tools of a `Reach` at each step, and guard their calls.

    The agent is changed in place, so this also covers handoffs to it and later clones of it. A call that needs
    approval interrupts the run. Run the agent with `tool_not_found_behavior="return_error_to_model"`, or the SDK
    raises an exception when the model calls a tool that it was shown only for an earlier message.

    Args:
        agent: The agent to change.
        reach: The `Reach` that routes and guards. Its own tools are offered too.
        tools: Tools to add to the agent, unless it has them. The function tools among them are routed and guarded.
        context: Returns the caller, given the `RunContextWrapper`. By default, the caller is the run's `context` if
            that is a `Context`.
        conversation: Returns the conversation's id, given the `RunContextWrapper`. Always pass this. Without it each
            run is a separate conversation, so a write that timed out in one run could be made again in the next.

    Raises:
        TypeError: An argument is of the wrong type, such as a bare function in `tools`.
        ValueError: The agent already uses a `Reach`.
        DefinitionError: One of `tools` is deferred or in a namespace.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"agent must be an Agent of OpenAI Agents, not {type(agent).__qualname__}.")
    if isinstance(agent, _RoutedAgent):
        raise ValueError(f"The agent {agent.name!r} already uses a Reach.")
    adapter = AdapterConfig(reach, context, conversation)
    handed_over = frozenset(filter(None, map(_name_to_route, tools)))
    adapter.expect(handed_over)
    agent.tools = [*agent.tools, *(tool for tool in tools if not any(tool is each for each in agent.tools))]
    # The SDK has no hook for a list of tools that changes, and a copy would be missed by the handoffs that lead here.
    attributes = {"_adapter": adapter, "_handed_over": handed_over}
    agent.__class__ = type(type(agent).__name__, (_RoutedAgent, type(agent)), attributes)


class _RoutedAgent(Agent[Any]):
    """The mixin that `use_reach` adds to an agent's class."""

    _adapter: AdapterConfig[_Run]
    _handed_over: frozenset[str]

    @override
    async def get_all_tools(self, run_context: _Run) -> list[Tool]:
        enabled = await super().get_all_tools(run_context)
        handed_over = {
            tool.name: tool for tool in enabled if isinstance(tool, FunctionTool) and tool.name in self._handed_over
        }
        kept = [tool for tool in enabled if tool is not handed_over.get(tool.name)]
        step = self._step(run_context, list(map(_as_framework_tool, handed_over.values())))
        forced = self.model_settings.tool_choice
        # A run that resumes needs the tools of its open calls, even one that is no longer permitted.
        waiting = _names_with_open_calls(run_context, step.names())
        also = [forced, *waiting] if isinstance(forced, str) else waiting
        functions = await asyncio.to_thread(step.routed_functions, also)
        functions |= {name: _EMPTY_DEFINITION for name in waiting if name not in functions}
        taken = {tool.name for tool in kept}
        routed = [_GuardedTool(step, name, handed_over, self).as_tool(each) for name, each in functions.items()]
        return [*kept, *(tool for tool in routed if tool.name not in taken)]

    def _step(self, run: _Run, framework_tools: list[FrameworkTool]) -> AdapterStep:
        is_new = run not in _RUN_IDS
        run_id = _RUN_IDS.setdefault(run, f"run-{secrets.token_hex(8)}")
        make_step = partial(self._adapter.step, run, run.turn_input, framework_tools, run_context=run.context)
        step = make_step(conversation=run_id)
        if is_new and not run._tool_invocations:
            step.start_new_turn()
        if _open_calls(run) and (waiting := step.requested(run._tool_invocations)):
            _RUN_IDS[run] = waiting[-1].caller.conversation  # a resumed run has a new wrapper, so recover its id
        return make_step(conversation=_RUN_IDS[run])


@dataclass(frozen=True)
class _GuardedTool:
    """One tool at one step. `handed_over` holds all the tools that `agent` has handed over."""

    step: AdapterStep
    name: str
    handed_over: Mapping[str, FunctionTool]
    agent: Agent[Any]

    @property
    def original(self) -> FunctionTool | None:
        """The agent's tool of this name, if it was handed over."""
        return self.handed_over.get(self.name)

    def as_tool(self, function: Function) -> FunctionTool:
        """Return the SDK's tool, which shows the definition `function` and sends its calls through the guard."""
        if self.original:
            tool = copy(self.original)
        else:
            tool = FunctionTool(self.name, "", {}, self._invoke, strict_json_schema=False)
        tool.description = function["description"]
        tool.params_json_schema = function["parameters"]
        tool.on_invoke_tool = self._invoke
        tool.strict_json_schema = False
        tool.output_json_schema = tool._output_type_adapter = None  # a refusal would not fit them
        # Set only where needed: with a function here, the SDK asks a person about any arguments that it cannot parse.
        if tool.needs_approval or self.step.may_need_approval(self.name):
            tool.needs_approval = self._needs_approval
        return tool

    async def _needs_approval(self, run: _Run, arguments: dict[str, Any], call_id: str) -> bool:
        """Whether to ask a person. Nobody is asked about a call with references, which `_invoke` then refuses."""
        denied = [each for each in run._tool_invocations if run.is_tool_approved(self.name, each) is False]
        await self.step.record_denial(self.step.requested(each for each in denied if each != call_id))
        call, is_needed = await self._judge(run, arguments, call_id)
        if call and call.written:
            return False
        if is_needed and call:
            self.step.record_request(call_id, call)
        return is_needed

    async def _judge(self, run: _Run, arguments: dict[str, Any], call_id: str) -> tuple[Call | None, bool]:
        """Return the call, and whether the guard or the tool's own rule, given converted arguments, wants approval."""
        call, needs_approval = await self.step.dry_run(self.name, arguments)
        arguments_json = json.dumps(call.arguments if call else arguments)
        own_rule = (
            self.original
            and (await evaluate_function_tool_approval(self.original, run, arguments_json, call_id)).outcome
        )
        return call, own_rule not in (None, "invoke") or needs_approval

    async def _invoke(self, context: ToolContext[Any], arguments: str) -> Any:
        name, real_arguments = self.step.unwrap(self.name, arguments)
        if name != self.name:
            return await replace(self, name=name)._relay(context, real_arguments)
        is_approved = context.is_tool_approved(self.name, context.tool_call_id)
        if isinstance(given := as_data(arguments), dict) and PREFIX in json.dumps(given):
            call, is_needed = await self._judge(context, given, context.tool_call_id)
            if is_needed and (call.written if call else not is_approved):
                return _WRITE_OUT.format(name=self.name)
        approved = Approved(_identity_of(context), arguments) if is_approved else None
        run = partial(_run, self.original, context) if self.original else None
        answer = await self.step.call(self.name, arguments, run, approved)
        if answer.result is None or answer.result.status == "failed":
            return answer.text
        if answer.is_unchanged:
            return answer.result.returned
        media = _parts_of(answer.result.returned)[1]
        return [{"type": "text", "text": answer.text}, *media] if media else answer.text

    async def _relay(self, context: ToolContext[Any], arguments: Any) -> Any:
        """Run the call inside `call_tool`, unless that would bypass a rule that the SDK applies by name."""
        call, needs_approval = await self.step.dry_run(self.name, arguments)
        has_rules = self.agent.tool_use_behavior != "run_llm_again" or (self.original and _has_rules(self.original))
        if call and (needs_approval or has_rules):
            self.step.show(self.name)
            return CALL_DIRECTLY.format(name=self.name)
        context = copy(context)
        context.tool_name, context.tool_arguments = self.name, as_text(arguments or {})
        return await self._invoke(context, arguments)


def _has_rules(tool: FunctionTool) -> bool:
    guardrails = tool.tool_input_guardrails or tool.tool_output_guardrails
    return bool(tool.needs_approval or guardrails or tool.allowed_callers or tool._is_agent_tool)


async def _run(tool: FunctionTool, context: ToolContext[Any], arguments: dict[str, Any]) -> FrameworkResult:
    raising = set_function_tool_failure_error_function(copy(tool), None)  # or a failure would pass for a result
    try:
        returned = await raising.on_invoke_tool(context, json.dumps(arguments, ensure_ascii=False))
    except Exception as error:
        if tool._use_default_failure_error_function:
            raise
        text = await maybe_invoke_function_tool_failure_error_function(function_tool=tool, context=context, error=error)
        return FrameworkResult(text or f"{tool.name} failed.", status="failed", raised=error if text is None else None)
    scope = get_agent_tool_state_scope(context)
    nested = context.tool_call and peek_agent_tool_run_result(context.tool_call, scope_id=scope)
    return FrameworkResult(_parts_of(returned)[0], returned, "paused" if nested and nested.interruptions else "done")


def _identity_of(context: ToolContext[Any]) -> list[str | None]:
    """Identify a call. Some servers number the calls of each response from 0, so its own id is not enough."""
    origin = getattr(context.tool_call, "provider_data", None) or {}
    return [origin.get("response_id"), getattr(context.tool_call, "id", None), context.tool_call_id]


def _parts_of(returned: Any) -> tuple[str, list[Any]]:
    """Split a result into its text, and its images and files."""
    items = returned if isinstance(returned, list | tuple) else [returned]
    parts = [ItemHelpers._maybe_get_output_as_structured_function_output(item) for item in items]
    if not parts or None in parts:
        return as_text(returned), []
    texts = [part.text for part in parts if part and part.type == "text"]
    return "\n".join(texts), [part for part in parts if part and part.type != "text"]


def _name_to_route(tool: Tool) -> str | None:
    """Return a function tool's name, or None for another kind of tool, such as one that the provider runs."""
    if not isinstance(tool, FunctionTool):
        if callable(tool):
            raise TypeError(f"{tool!r} is not a tool. Wrap it in function_tool, or give it to reach.add.")
        return None
    if tool.defer_loading or tool.qualified_name != tool.name:
        raise DefinitionError(f"{tool.qualified_name} is deferred or in a namespace, so it cannot be routed as well.")
    return tool.name


def _as_framework_tool(tool: FunctionTool) -> FrameworkTool:
    return FrameworkTool(tool.name, tool.description, tool.params_json_schema, tool.timeout_seconds)


def _open_calls(run: _Run) -> set[tuple[str, str]]:
    """Return the type and approval scope of each unfinished call. The SDK keeps only that digest of its tool."""
    return {
        (each.invocation_type, each.approval_scope) for each in run._tool_invocations.values() if not each.completed
    }


def _names_with_open_calls(run: _Run, names: Iterable[str]) -> list[str]:
    if not (calls := _open_calls(run)):
        return []
    return [name for name in names if tool_invocation_approval_scope({"type": "function_call", "name": name}) in calls]
