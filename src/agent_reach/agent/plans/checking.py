"""Finds, before any step runs, the calls in a given plan that could never be made."""

from agent_reach.agent.correcting import Objection
from agent_reach.agent.plans.plan import Plan
from agent_reach.agent.steps.prompt import UNKNOWN_VALUE
from agent_reach.agent.steps.step import Step
from agent_reach.agent.steps.verifying import verified
from agent_reach.catalog.context import Caller
from agent_reach.catalog.outcome import Stop
from agent_reach.catalog.tool import Tool
from agent_reach.errors import DefinitionError
from agent_reach.reach import Reach


async def check_calls(reach: Reach, caller: Caller, plan: Plan) -> None:
    """Raises `DefinitionError`."""
    variables = plan.variables | {step.save_as: UNKNOWN_VALUE for step in plan.steps if step.save_as}
    for number, step in enumerate(plan.steps, start=1):
        try:
            if step.brings_its_call:
                await _check(reach, caller, step, variables)
        except (Objection, Stop) as problem:
            reason = " ".join(
                str(problem).removeprefix("- ").split(" Use find_tools")[0].split(" Do not try")[0].split()
            )
            raise DefinitionError(f"Nothing has run, because step {number} could not: {reason}") from None


async def _check(reach: Reach, caller: Caller, step: Step, variables: dict[str, object]) -> None:
    """Only the definition is asked, since earlier steps may change what a tool's own code would say."""
    if any(tool.available_when for tool in reach._catalog.snapshot().versions(step.tool or "")):
        return
    tool = reach._guard.choose(step.tool or "", caller.context)
    definition = Tool(tool.name, tool.description, tool.parameters, risk=tool.risk)
    decision = await verified(reach._guard, caller, definition, tool.name, step.arguments or {}, variables)
    if decision.missing:
        raise Objection(f"{decision.reason}.")
