"""`reach run` runs a plan, or has a model write one for a goal."""

import json
import sys
from contextlib import redirect_stdout, suppress
from typing import Annotated, Any

import typer

from agent_reach.agent.agent import Agent
from agent_reach.agent.results import Run, RunStep
from agent_reach.cli.options import (
    AsJson,
    BaseUrl,
    ConfigFile,
    ModelName,
    Scopes,
    StateFile,
    Tenant,
    ToolFiles,
    User,
    context_of,
    open_agent,
    open_model,
)
from agent_reach.cli.output import echo, print_json
from agent_reach.cli.records import is_interactive, prompt_for_approval
from agent_reach.errors import ConfigError
from agent_reach.serialization import outcome_data
from agent_reach.types.call import Status

_STYLES = {Status.OK: "green", Status.STARTED: "dim", Status.NEEDS_APPROVAL: "yellow"}


def run(
    goal_or_plan: Annotated[str | None, typer.Argument(help="A goal, or a plan's .yaml or .json file.")] = None,
    variables: Annotated[list[str] | None, typer.Option("--var", help="NAME=VALUE, or NAME:=JSON; repeatable.")] = None,
    resume: Annotated[str | None, typer.Option(metavar="ID", help="Go on with this run, or retry it.")] = None,
    tools: ToolFiles = None,
    model: ModelName = None,
    base_url: BaseUrl = None,
    conversation: Annotated[str | None, typer.Option(help="Keeps this run apart from others of the plan.")] = None,
    user: User = None,
    scope: Scopes = None,
    tenant: Tenant = None,
    state: StateFile = None,
    as_json: AsJson = False,
    _: ConfigFile = None,
) -> None:
    """Run a plan, or have a model write one for a goal. The same command goes on with an unfinished run."""
    if (goal_or_plan is None) == (resume is None):
        raise ConfigError("Give a goal or a plan's file, or else --resume ID.")
    given = dict(map(_parse_variable, variables or ()))
    with open_agent(tools, model=model, base_url=base_url, state=state) as agent, redirect_stdout(sys.stderr):
        if goal_or_plan is not None:
            context = context_of(user, scope, tenant)
            result = agent.run(goal_or_plan, given, context=context, conversation=conversation, on_step=_show_step)
        else:
            result = resume_run(agent, resume or "", retry=True)
        while result.pending and is_interactive() and not as_json:
            decisions = [prompt_for_approval(agent.reach, waiting) for waiting in result.pending]
            result = resume_run(agent, result.id)
            if {outcome.id for outcome in decisions} & {outcome.id for outcome in result.pending}:
                echo("\n".join(outcome.text for outcome in decisions), "yellow", err=True)
                break
    if as_json:
        print_json(run_data(result))
    else:
        print_run(result)
    raise typer.Exit(int(result.status is not Status.OK))


def resume_run(agent: Agent, run_id: str, *, retry: bool = False) -> Run:
    """Continue a stored run, and print each step as it ends. With `retry`, a run that failed is tried again."""
    from agent_reach.agent.plans.runner import PlanRunner  # here, because it imports SQLAlchemy

    engine = agent.reach.engine
    with open_model(engine.config) as model:
        return engine.loop.run(PlanRunner(engine, model, _show_step).resume(run_id, None, retry=retry))


def print_run(result: Run) -> None:
    """Print a run's text, and how to go on if a step failed or was interrupted."""
    echo(result.text)
    if result.status is Status.FAILED and result.steps:
        echo(f"To try again from there, give --resume {result.id} in place of the plan.", "dim", err=True)
    elif result.status is Status.CANCELLED:
        echo(f"To go on, give --resume {result.id} in place of the plan.", "dim", err=True)


def run_data(result: Run) -> dict[str, Any]:
    """Return a run as plain data, for `--json`."""
    steps = [vars(step) | {"outcome": step.outcome and outcome_data(step.outcome)} for step in result.steps]
    summary = {key: getattr(result, key) for key in ("id", "status", "text", "results")}
    return summary | {"steps": steps, "pending": list(map(outcome_data, result.pending))}


def _show_step(step: RunStep) -> None:
    assert step.outcome is not None
    status = step.outcome.status
    echo(f"{step.number:>3}. {step.action}: {status}", _STYLES.get(status, "red"), err=True)


def _parse_variable(assignment: str) -> tuple[str, Any]:
    name, equals, value = assignment.partition("=")
    if equals and not name.endswith(":"):
        return name.strip(), value
    with suppress(ValueError, RecursionError):
        return name.removesuffix(":").strip(), json.loads(value)
    raise ConfigError(f"--var takes NAME=VALUE or NAME:=JSON, not {assignment!r}.")
