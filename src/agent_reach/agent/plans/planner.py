"""Has a model write the steps towards a goal, at first and again after one has failed."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from agent_reach.agent.plans.plan import check_names, read_steps
from agent_reach.agent.plans.progress import StepProgress
from agent_reach.agent.steps.prompt import list_variables
from agent_reach.agent.steps.step import Step
from agent_reach.agent.steps.validation import unknown_tool_in
from agent_reach.agent.structured_output import ModelRetry, ask_for_json
from agent_reach.catalog.definitions import first_sentence, signature_line, typed_signature
from agent_reach.catalog.registry import RUN_CODE_NAME
from agent_reach.catalog.tool import Tool
from agent_reach.engine import Engine
from agent_reach.errors import DefinitionError
from agent_reach.models.messages import Model
from agent_reach.text import shorten
from agent_reach.types.call import Outcome, Status
from agent_reach.types.context import Context

_TOOLS_SHOWN = 4  # times `router_top_k`, since a goal takes several tools
_PROMPT = """You write a plan that reaches the user's goal with these tools:

{tools}

Answer with one JSON object and nothing else:
{{"steps": [{{"action": "what to do, in a sentence", "tool": "the tool for it", "input": "all the values that it \
needs", "save_as": "a_name_for_the_result"}}]}}

- One step is one tool call. Use as few as will do, in order.
- You will not see results. To pass one on, write {{{{name}}}} or {{{{name.field}}}} in the input of a later step.
- Use a tool marked high risk only if the goal explicitly asks for what it does, and say so in the action.
- Never invent a value. If the goal cannot be reached, answer \
{{"steps": [], "reason": "why, in the user's language"}}."""
_ABOUT_CODE = """
- To loop, branch, filter or compute, give a step "code" in place of "tool" and "input", and otherwise leave "code" \
empty. It is Python without files or packages, and reads earlier results as plain variables. \
`await call_tool("name", {...})` gives a tool's value, and the last expression is the step's result. \
Calls in one asyncio.gather are approved together."""

_KEYS = ("action", "tool", "input", "save_as")
_CLOSED = {"type": "object", "additionalProperties": False}


class NoPlan(Exception):
    """The model gave no usable steps. The text says why."""


async def write_plan(
    engine: Engine,
    model: Model,
    context: Context,
    goal: str,
    variables: Mapping[str, Any],
    so_far: Sequence[StepProgress],
) -> list[Step]:
    """Ask the model for the steps that remain to reach `goal`. Raises `NoPlan` or `ModelError`."""
    reasons, with_code = [], engine.config.code_mode

    async def accept(answer: Any) -> list[Step]:
        fields = answer if isinstance(answer, dict) else {"steps": answer}
        try:
            steps = read_steps(fields.get("steps", fields.get("plan")), strict=False, with_code=with_code)
            check_names(steps, variables)
            if with_code:
                _check_programs(engine, context, steps)
        except DefinitionError as error:
            raise ModelRetry(f"The plan cannot be used: {error}") from None
        reasons.append(shorten(str(fields.get("reason") or "The model found no way to do it."), 1000))
        return steps

    tools = await asyncio.to_thread(engine.router.shortlist, goal, context, engine.config.router_top_k * _TOOLS_SHOWN)
    if not tools:
        raise NoPlan("There are no tools to plan with.")
    prompt = _PROMPT.format(tools=_list_tools(engine, tools)) + (_ABOUT_CODE if with_code else "")
    schema = _schema((*_KEYS, "code") if with_code else _KEYS)
    request = _request(goal, variables, so_far)
    try:
        steps = await ask_for_json(model, prompt, request, schema, accept, engine.config.max_corrections)
    except ModelRetry as retry:
        raise NoPlan(f"The model wrote no usable plan. {retry}") from None
    if not steps:
        raise NoPlan(reasons[-1])
    return steps


def _schema(keys: Sequence[str]) -> dict[str, Any]:
    step = _CLOSED | {"properties": {key: {"type": "string"} for key in keys}, "required": list(keys)}
    steps = {"type": "array", "items": step}
    return _CLOSED | {"properties": {"steps": steps, "reason": {"type": "string"}}, "required": ["steps"]}


def _check_programs(engine: Engine, context: Context, steps: Sequence[Step]) -> None:
    for number, step in enumerate(steps, start=1):
        if step.tool == RUN_CODE_NAME:
            raise DefinitionError(f'step {number}: write the program under "code".')
        if complaint := unknown_tool_in(step.code, engine.guard, context):
            raise DefinitionError(f"step {number}: {complaint}")


def _list_tools(engine: Engine, tools: list[Tool]) -> str:
    count = engine.count_tokens
    room = engine.config.context_budget_tokens
    lines: list[str] = []
    for tool in tools:
        gives = f" Gives: {shorten(tool.output_format, 200)}" if tool.output_format else ""
        risk = " [high risk]" if tool.risk == "high" else ""
        signature = typed_signature(tool) if engine.config.code_mode else signature_line(tool)
        line = f"- {signature} {first_sentence(tool.description)}{gives}{risk}"
        if (room := room - count(line)) < 0 and lines:
            break
        lines.append(line)
    return "\n".join(lines)


def _request(goal: str, variables: Mapping[str, Any], so_far: Sequence[StepProgress]) -> str:
    parts = [goal]
    if variables:
        parts.append(f"These variables have values already, and their names are taken:\n{list_variables(variables)}")
    if attempted := [_how_it_went(entry, entry.outcome) for entry in so_far if entry.outcome is not None]:
        parts.append("\n".join(["So far:", *attempted, "Plan only what is left, and go round what failed."]))
    return "\n\n".join(parts)


def _how_it_went(entry: StepProgress, outcome: Outcome) -> str:
    room = 1000 if entry.step.code else 400  # a program's error also has its line, and the shapes that it got
    ending = "done" if outcome.status is Status.OK else f"failed. {shorten(outcome.text, room)}"
    return f"- {entry.step.title}: {ending}" + (f" ({entry.change})" if entry.change else "")
