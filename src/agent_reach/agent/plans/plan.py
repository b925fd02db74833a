"""Reads a plan from a file or from data, and checks it before anything runs."""

import os
import re
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agent_reach.agent.steps.code import inputs_of, python_name, undefined_in
from agent_reach.agent.steps.references import NAME, REFERENCE, malformed_in, names_in
from agent_reach.agent.steps.step import Step, as_data, read_fields, read_step
from agent_reach.config import expand_home
from agent_reach.errors import DefinitionError, did_you_mean
from agent_reach.sources.documents import json_documents, read_text, yaml_documents

MAX_STEPS = 200

GoalOrPlan = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any] | str]

_SUFFIXES = (".yaml", ".yml", ".json", ".jsonl")
# To YAML, a bare {{name}} is a mapping in a mapping. So a reference's brackets are masked while YAML is parsed.
_PRIVATE_USE_CHARACTERS = "\U000f0001\U000f0002\U000f0003\U000f0004"
_MASK = str.maketrans("{}[]", _PRIVATE_USE_CHARACTERS)
_UNMASK = str.maketrans(_PRIVATE_USE_CHARACTERS, "{}[]")


@dataclass(frozen=True)
class Plan:
    """Steps to run, and the variables that they use. If there are no `steps`, a model writes them from the `goal`."""

    goal: str = ""
    steps: list[Step] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)


def read_plan(given: GoalOrPlan, variables: Mapping[str, Any] | None, tools: Container[str] = ()) -> Plan:
    """Return the checked plan for a goal, a file or plan data.

    `variables` override its own, and `tools` are the names in the catalogue. Raises `DefinitionError`.
    """
    is_file = isinstance(given, os.PathLike) or (isinstance(given, str) and _names_a_file(given))
    try:
        if isinstance(given, str) and not is_file:
            given = {"goal": given}
        data = _read_file(expand_home(given)) if isinstance(given, str | os.PathLike) else as_data(given)
        plan = _parse_plan(data, tools)
        plan = replace(plan, variables=plan.variables | as_data(dict(variables or {})))
        if invalid := [name for name in plan.variables if not NAME.fullmatch(name)]:
            raise DefinitionError(f"{invalid[0]!r} is no name for a variable.")
        check_names(plan.steps, plan.variables)
    except DefinitionError as error:
        raise DefinitionError(f"{given if is_file else 'The plan'}: {error}") from None
    return plan


def read_steps(data: Any, *, strict: bool, with_code: bool, tools: Container[str] = ()) -> list[Step]:
    """Return the steps in a list, skipping empty items. Raises `DefinitionError`."""
    if not isinstance(data, list):
        raise DefinitionError("steps must be a list. In YAML, start each step with '- '.")
    if len(data) > MAX_STEPS:
        raise DefinitionError(f"it has more than {MAX_STEPS} steps.")
    steps: list[Step] = []
    for each in filter(None, data):
        try:
            steps.append(read_step(each, strict=strict, with_code=with_code, tools=tools))
        except DefinitionError as error:
            raise DefinitionError(f"step {len(steps) + 1}: {error}") from None
    return steps


def dependencies(step: Step, known: Collection[str]) -> list[str]:
    """Return the names that must have a value before `step` can begin. A program reads only names that are `known`."""
    used = inputs_of(step.code, known).values() if step.code else names_in([step.action, step.input, step.arguments])
    return list(dict.fromkeys([*used, *(step.after or ())]))


def check_names(steps: Sequence[Step], variables: Collection[str]) -> None:
    """Raise `DefinitionError` if a reference is malformed or undefined, or a `save_as` name is taken.

    A step may use only variables and the results of earlier steps, so a plan cannot have a cycle.
    """
    known = set(variables)
    for number, step in enumerate(steps, start=1):
        if step.code:
            _check_program(number, step.code, known, steps)
        elif malformed := malformed_in([step.action, step.input, step.arguments]):
            raise DefinitionError(
                rf"step {number} has {malformed!r}, which is no reference. One is {{{{name}}}} or {{{{name.field}}}}, "
                r"with nothing to work out. For plain braces, write \{{."
            )
        for name in dependencies(step, known):
            if name not in known:
                is_later = any(other.save_as == name for other in steps)
                hint = " Move the step that saves it up." if is_later else did_you_mean(name, known)
                hint = hint or r" Give it as a variable; or, for plain braces, write \{{."
                raise DefinitionError(f"step {number} uses {name!r}, which no earlier step saves.{hint}")
        if step.save_as in known:
            raise DefinitionError(f"step {number} saves as {step.save_as!r}, a name that is taken.")
        if step.save_as:
            known.add(step.save_as)


def _check_program(number: int, code: str, known: Collection[str], steps: Sequence[Step]) -> None:
    try:
        undefined = undefined_in(code, known)
    except DefinitionError as error:
        raise DefinitionError(f"step {number}: {error}") from None
    if not undefined:
        return
    name = undefined[0]
    hint = did_you_mean(name, map(python_name, known)) or " Give it as a variable, or define it in the code."
    if any(python_name(other.save_as or "") == name for other in steps[number:]):
        hint = " Move the step that saves it up."
    elif hyphenated := [each for each in known if "-" in each and each in code]:
        hint = f" In code, write {python_name(hyphenated[0])} for {hyphenated[0]}."
    raise DefinitionError(f"step {number} uses {name!r}, which no earlier step saves.{hint}")


def _names_a_file(text: str) -> bool:
    """Whether `text` is a path. A goal may end in a file's name too, as in "summarise data.json"."""
    return text.lower().endswith(_SUFFIXES) and (os.path.isfile(text) or re.fullmatch(r"[!-~]+", text) is not None)


def _read_file(path: Path) -> Any:
    if path.suffix.lower() not in _SUFFIXES:
        raise DefinitionError(f"a plan's file ends in {', '.join(_SUFFIXES)}.")
    text = read_text(path)
    if path.suffix.lower().startswith(".json"):
        documents = [as_data(document) for _, document in json_documents(text)]
    else:
        masked = REFERENCE.sub(lambda reference: reference[0].translate(_MASK), text)
        documents = [_unmask(as_data(document)) for _, document in yaml_documents(masked) if document is not None]
    return documents[0] if len(documents) == 1 and path.suffix.lower() != ".jsonl" else documents


def _unmask(value: Any) -> Any:
    if isinstance(value, dict):
        return {_unmask(key): _unmask(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_unmask, value))
    return value.translate(_UNMASK) if isinstance(value, str) else value


def _parse_plan(data: Any, tools: Container[str]) -> Plan:
    if not isinstance(data, list | dict):
        raise DefinitionError("it must be a list of steps, or a mapping with goal, variables and steps.")
    keys = ("goal", "steps", "variables", "name", "title", "description")
    fields: dict[str, Any] = {"steps": data} if isinstance(data, list) else read_fields(data, keys, strict=True)
    goal = str(fields.get("goal", "")).strip()
    steps = read_steps(fields.get("steps", []), strict=True, with_code=True, tools=tools)
    if not goal and not steps:
        raise DefinitionError("it has neither steps nor a goal.")
    if not isinstance(variables := fields.get("variables", {}), dict):
        raise DefinitionError("variables must be a mapping of names to values.")
    return Plan(goal, steps, variables)
