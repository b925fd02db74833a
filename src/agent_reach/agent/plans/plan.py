"""Reads a plan from a file or from data, and checks it before anything runs."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agent_reach.agent.steps.references import NAME, REFERENCE, malformed_in, names_in
from agent_reach.agent.steps.step import Step, as_data, read_fields, read_step
from agent_reach.errors import DefinitionError, did_you_mean
from agent_reach.sources.documents import json_documents, read_text, yaml_documents

MAX_STEPS = 200

GoalOrPlan = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any] | str]

_ENDINGS = (".yaml", ".yml", ".json", ".jsonl")
# To YAML, a bare {{name}} is a mapping in a mapping. These hide the braces from it.
_OPEN, _CLOSE = "\U000f0001", "\U000f0002"
_HIDE, _SHOW = (
    str.maketrans("{}[]", f"{_OPEN}{_CLOSE}\U000f0003\U000f0004"),
    str.maketrans(f"{_OPEN}{_CLOSE}\U000f0003\U000f0004", "{}[]"),
)


@dataclass(frozen=True)
class Plan:
    """With no `steps`, a model is to write them from the `goal`."""

    goal: str = ""
    steps: list[Step] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)


def read_plan(given: GoalOrPlan, variables: Mapping[str, Any] | None) -> Plan:
    """Raises `DefinitionError`."""
    is_file = isinstance(given, os.PathLike) or (isinstance(given, str) and _names_a_file(given))
    try:
        if isinstance(given, str) and not is_file:
            given = {"goal": given}
        written = _in_file(Path(given).expanduser()) if isinstance(given, str | os.PathLike) else as_data(given)
        plan = _plan(written)
        plan = replace(plan, variables=plan.variables | as_data(dict(variables or {})))
        if unnamed := [name for name in plan.variables if not NAME.fullmatch(name)]:
            raise DefinitionError(f"{unnamed[0]!r} is no name for a variable.")
        check_names(plan.steps, plan.variables)
    except DefinitionError as error:
        raise DefinitionError(f"{given if is_file else 'The plan'}: {error}") from None
    return plan


def read_steps(written: Any, *, strict: bool) -> list[Step]:
    if not isinstance(written, list):
        raise DefinitionError("steps must be a list. In YAML, start each step with '- '.")
    if len(written) > MAX_STEPS:
        raise DefinitionError(f"it has more than {MAX_STEPS} steps.")
    steps: list[Step] = []
    for each in filter(None, written):
        try:
            steps.append(read_step(each, strict=strict))
        except DefinitionError as error:
            raise DefinitionError(f"step {len(steps) + 1}: {error}") from None
    return steps


def needs(step: Step) -> list[str]:
    """The names that must have a value before `step` can begin."""
    return list(dict.fromkeys([*names_in([step.action, step.input, step.arguments]), *(step.after or ())]))


def check_names(steps: Sequence[Step], variables: Collection[str]) -> None:
    """A step may use only what stands above it, so a plan cannot go round in a circle."""
    known = set(variables)
    for number, step in enumerate(steps, start=1):
        if written := malformed_in([step.action, step.input, step.arguments]):
            raise DefinitionError(
                rf"step {number} has {written!r}, which is no reference. One is {{{{name}}}} or {{{{name.field}}}}, "
                r"with nothing to work out. For plain braces, write \{{."
            )
        for name in needs(step):
            if name not in known:
                is_later = any(other.save_as == name for other in steps)
                hint = " Move the step that saves it up." if is_later else did_you_mean(name, known)
                hint = hint or r" Give it as a variable; or, for plain braces, write \{{."
                raise DefinitionError(f"step {number} uses {name!r}, which no earlier step saves.{hint}")
        if step.save_as in known:
            raise DefinitionError(f"step {number} saves as {step.save_as!r}, a name that is taken.")
        known |= {step.save_as} if step.save_as else set()


def _names_a_file(text: str) -> bool:
    """A goal may end in a file's name too, as in "summarise data.json"."""
    return text.lower().endswith(_ENDINGS) and (os.path.isfile(text) or re.fullmatch(r"[!-~]+", text) is not None)


def _in_file(path: Path) -> Any:
    if path.suffix.lower() not in _ENDINGS:
        raise DefinitionError(f"a plan's file ends in {', '.join(_ENDINGS)}.")
    text = read_text(path)
    if path.suffix.lower().startswith(".json"):
        documents = [as_data(document) for _, document in json_documents(text)]
    else:
        hidden = REFERENCE.sub(lambda reference: reference[0].translate(_HIDE), text)
        documents = [_shown(as_data(document)) for _, document in yaml_documents(hidden) if document is not None]
    return documents[0] if len(documents) == 1 and path.suffix.lower() != ".jsonl" else documents


def _shown(value: Any) -> Any:
    if isinstance(value, dict):
        return {_shown(key): _shown(held) for key, held in value.items()}
    if isinstance(value, list):
        return list(map(_shown, value))
    return value.translate(_SHOW) if isinstance(value, str) else value


def _plan(written: Any) -> Plan:
    if not isinstance(written, list | dict):
        raise DefinitionError("it must be a list of steps, or a mapping with goal, variables and steps.")
    keys = ("goal", "steps", "variables", "name", "title", "description")
    fields: dict[str, Any] = (
        {"steps": written} if isinstance(written, list) else read_fields(written, keys, strict=True)
    )
    goal, steps = str(fields.get("goal", "")).strip(), read_steps(fields.get("steps", []), strict=True)
    if not goal and not steps:
        raise DefinitionError("it has neither steps nor a goal.")
    if not isinstance(variables := fields.get("variables", {}), dict):
        raise DefinitionError("variables must be a mapping of names to values.")
    return Plan(goal, steps, variables)
