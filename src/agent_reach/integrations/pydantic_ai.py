"""The adapter for pydantic-ai, as a toolset."""

import asyncio
import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from typing_extensions import override

from agent_reach.catalog.json import ArgumentParseError, parse_arguments
from agent_reach.errors import needing_extra
from agent_reach.integrations._adapter import (
    CALL_DIRECTLY,
    AdapterConfig,
    AdapterResult,
    AdapterStep,
    Approved,
    Function,
)
from agent_reach.reach import Reach
from agent_reach.sources.framework_tools import FrameworkResult, FrameworkTool
from agent_reach.types.context import Context

with needing_extra("pydantic-ai", "agent_reach.integrations.pydantic_ai"):
    from pydantic import ValidationError
    from pydantic_ai import RunContext, Tool, ToolDefinition, exceptions, messages
    from pydantic_ai.toolsets import AbstractToolset, CombinedToolset, FunctionToolset, ToolsetTool, WrapperToolset

    from agent_reach.integrations._pydantic_messages import as_chat, denied_in_this_turn, last_response

__all__ = ["ReachToolset"]

_UNPARSED_KEY = "\0unread"  # the key under which arguments that cannot be parsed travel to the guard
_NAME_KEY = "agent_reach_name"  # the metadata key for a tool's name before any wrapper renames it
_FRAMEWORK_EXCEPTIONS = (
    *(exceptions.ModelRetry, exceptions.ToolFailed, exceptions.SkipToolExecution),
    *(exceptions.RunCancelled, exceptions.UsageLimitExceeded, exceptions.UserError),
)


class _PassThroughValidator:
    """Replaces pydantic-ai's validator, so that the guard is the one to validate arguments."""

    def validate_json(self, input: Any, **_: Any) -> dict[str, Any]:
        """Parse the arguments without validating them."""
        try:
            return parse_arguments(input)
        except ArgumentParseError:
            return {_UNPARSED_KEY: input}

    validate_python = validate_json


@dataclass(kw_only=True)
class _RoutedTool(ToolsetTool[Any]):
    """A tool as one step shows it. `original` is set for a tool that was handed over."""

    step: AdapterStep
    original: ToolsetTool[Any] | None


class ReachToolset(WrapperToolset[Any]):
    """A pydantic-ai toolset that offers the routed tools of a `Reach` at each step, and guards their calls.

    A call that needs approval pauses the run. That needs `DeferredToolRequests` among the agent's output types, or
    else the call raises `UserError`. The approver may change its arguments with `override_args`.

    Args:
        reach: The `Reach` that routes and guards. Its own tools are offered too.
        tools: Functions, pydantic-ai `Tool`s or toolsets to route and guard as well. Move them here from the agent,
            because pydantic-ai rejects two tools with the same name.
        context: Returns the caller, given the `RunContext`. By default, the caller is `deps` if that is a `Context`, or
            else the run's `user_id`.
        conversation: Returns the conversation's id, given the `RunContext`. By default, it is the run's
            `conversation_id`.

    Raises:
        TypeError: `reach` is not a `Reach`, or `context` or `conversation` is not a function.
    """

    def __init__(
        self,
        reach: Reach,
        tools: Sequence[AbstractToolset[Any] | Tool[Any] | Callable[..., Any]] = (),
        *,
        context: Callable[[RunContext[Any]], Context | None] | None = None,
        conversation: Callable[[RunContext[Any]], str | None] | None = None,
    ) -> None:
        self._adapter = AdapterConfig(reach, context, conversation)
        given = [tools] if isinstance(tools, AbstractToolset) else list(tools)
        functions = FunctionToolset[Any]([each for each in given if not isinstance(each, AbstractToolset)])
        toolsets = [functions, *(each for each in given if isinstance(each, AbstractToolset))]
        self._adapter.expect(name for each in toolsets if isinstance(each, FunctionToolset) for name in each.tools)
        super().__init__(CombinedToolset(toolsets))

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        """Return the tools that are routed for the last user request, and all external tools."""
        given = await self.wrapped.get_tools(ctx)
        external = {name: tool for name, tool in given.items() if tool.tool_def.kind == "external"}
        framework_tools = [_as_framework_tool(tool.tool_def) for name, tool in given.items() if name not in external]
        run_context = ctx.deps if isinstance(ctx.deps, Context) else Context(user=ctx.user_id)
        conversation = ctx.conversation_id or ctx.run_id or ""
        step = self._adapter.step(
            ctx, list(as_chat(ctx.messages)), framework_tools, run_context=run_context, conversation=conversation
        )
        # The tools just called stay listed: a resumed run needs them, and calling an unlisted tool twice ends a run.
        called = [step.unwrap(call.tool_name, call.args)[0] for call in last_response(ctx.messages).tool_calls]
        functions = await asyncio.to_thread(step.routed_functions, called)
        routed = {name: self._routed_tool(step, each, given.get(name), ctx) for name, each in functions.items()}
        return routed | external

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        """Check a call and run it. Raises `ApprovalRequired` if a person must approve it first."""
        assert isinstance(tool, _RoutedTool)  # an external tool is never called here
        step = tool.step
        arguments = tool_args.get(_UNPARSED_KEY, tool_args)
        real_name, real_arguments = step.unwrap(name, arguments)
        if real_name != name:
            return await _relay(step, real_name, real_arguments, ctx)
        approved = _approval_of(ctx, arguments) if ctx.tool_call_approved else None
        is_edited = approved is not None and approved.is_edited
        if is_edited and (problem := await step.why_invalid(name, arguments)):
            raise exceptions.ApprovalRequired(metadata={"error": problem})
        if approved is None:
            await step.record_denial(step.requested(denied_in_this_turn(ctx.messages)))
            call, needs_approval = await step.dry_run(name, arguments)
            if call and needs_approval:
                step.record_request(ctx.tool_call_id or "", call)
                # The request itself has the model's arguments, in which a reference hides its value.
                raise exceptions.ApprovalRequired(metadata={"arguments": call.arguments} if call.written else None)
        run = partial(self._run, name, ctx, tool.original, is_edited=is_edited) if tool.original else None
        return _as_return_value(await step.call(name, arguments, run, approved))

    # These are overridden because the base class copies itself by its fields, which this constructor does not take.

    @override
    async def for_run(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        return self._with_wrapped(await self.wrapped.for_run(ctx))

    @override
    async def for_run_step(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        return self._with_wrapped(await self.wrapped.for_run_step(ctx))

    @override
    def visit_and_replace(
        self, visitor: Callable[[AbstractToolset[Any]], AbstractToolset[Any]]
    ) -> AbstractToolset[Any]:
        return self._with_wrapped(self.wrapped.visit_and_replace(visitor))

    def _with_wrapped(self, wrapped: AbstractToolset[Any]) -> AbstractToolset[Any]:
        other = self if wrapped is self.wrapped else copy(self)
        other.wrapped = wrapped
        return other

    def _routed_tool(
        self, step: AdapterStep, function: Function, original: ToolsetTool[Any] | None, ctx: RunContext[Any]
    ) -> _RoutedTool:
        base = original.tool_def if original else ToolDefinition(name=function["name"])
        tool = step.engine.catalog.get(function["name"])
        may_write = function["name"] == "call_tool" or (tool is not None and tool.has_side_effects)
        definition = replace(
            base,
            description=function["description"],
            parameters_json_schema=function["parameters"],
            metadata={**(base.metadata or {}), _NAME_KEY: function["name"]},
            strict=False,
            defer_loading=False,
            sequential=base.sequential or may_write,
        )
        retries = original.max_retries if original else ctx.max_retries
        return _RoutedTool(
            toolset=self,
            tool_def=definition,
            max_retries=retries,
            args_validator=_PassThroughValidator(),
            step=step,
            original=original,
        )

    async def _run(
        self, name: str, ctx: RunContext[Any], tool: ToolsetTool[Any], arguments: dict[str, Any], *, is_edited: bool
    ) -> FrameworkResult:
        try:
            typed = tool.args_validator.validate_json(json.dumps(arguments), context=ctx.validation_context)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            return FrameworkResult(f"{name} refused its arguments: {'; '.join(problems)}", status="invalid")
        try:
            if tool.args_validator_func and inspect.isawaitable(check := tool.args_validator_func(ctx, **typed)):
                await check
            returned = await self.wrapped.call_tool(name, typed, ctx, tool)
        except exceptions.ApprovalRequired as error:
            return FrameworkResult("It waits for approval.", status="paused", raised=error)
        except exceptions.CallDeferred as error:
            return FrameworkResult("Its result will come from outside.", raised=error)
        except _FRAMEWORK_EXCEPTIONS as error:
            # Raised again, a message for the model would lack the note that its arguments were changed.
            needs_note = is_edited and isinstance(error, exceptions.ModelRetry | exceptions.ToolFailed)
            return FrameworkResult(str(error), status="failed", raised=None if needs_note else error)
        return FrameworkResult(_return_part(returned).model_response_str(), returned)


def _approval_of(ctx: RunContext[Any], arguments: Any) -> Approved:
    """Describe an approved call. The history keeps the model's own arguments, also after `override_args`."""
    response = last_response(ctx.messages)
    # Some servers number the calls of each response from 0, so the call's own id is not enough.
    identity = [response.provider_response_id, ctx.tool_call_id]
    made = next((call for call in response.tool_calls if call.tool_call_id == ctx.tool_call_id), None)
    if made is None:
        return Approved(identity, arguments)
    parsed = _PassThroughValidator().validate_json(made.args)
    asked = parsed.get(_UNPARSED_KEY, parsed)
    # Only this private field tells the approver's change from one that a hook of the application has made.
    sent = getattr(ctx, "_tool_call", None)
    return Approved(identity, asked, is_edited=sent.args != made.args if sent else arguments != asked)


async def _relay(step: AdapterStep, name: str, arguments: Any, ctx: RunContext[Any]) -> Any:
    """Send the call inside `call_tool` through the whole agent, so that its filters and hooks see the real name.

    A call that needs approval has to be made directly, or a person would be asked about `call_tool`.
    """
    call, needs_approval = await step.dry_run(name, arguments)
    if call is None:  # the guard rejects the call, and its outcome says why
        return _as_return_value(await step.call(name, arguments, None))
    step.show(name)
    if not needs_approval and (manager := ctx.tool_manager) is not None:
        tools = await manager.toolset.get_tools(ctx)
        for definition in (tool.tool_def for tool in tools.values()):  # a wrapper may have renamed it
            if (definition.metadata or {}).get(_NAME_KEY) == name and not definition.defer:
                manager = replace(manager, tools=tools)
                part = messages.ToolCallPart(definition.name, arguments, ctx.tool_call_id or "")
                with suppress(exceptions.ApprovalRequired):
                    validated = await manager.validate_tool_call(part, wrap_validation_errors=False)
                    return await manager.execute_tool_call(validated, wrap_validation_errors=False)
    raise exceptions.ToolFailed(CALL_DIRECTLY.format(name=name))


def _as_framework_tool(definition: ToolDefinition) -> FrameworkTool:
    return FrameworkTool(
        definition.name, definition.description or "", definition.parameters_json_schema, definition.timeout
    )


def _as_return_value(answer: AdapterResult) -> Any:
    if answer.failed:
        raise exceptions.ToolFailed(answer.text)  # unlike ModelRetry, it leaves the counting of tries to the guard
    if answer.result is None:
        return answer.text
    returned = answer.result.returned
    if answer.is_unchanged:
        return returned
    value = [answer.text, *files] if (files := _return_part(returned).files) else answer.text
    return replace(returned, return_value=value) if isinstance(returned, messages.ToolReturn) else value


def _return_part(returned: Any) -> messages.ToolReturnPart:
    return messages.ToolReturnPart("", returned.return_value if isinstance(returned, messages.ToolReturn) else returned)
