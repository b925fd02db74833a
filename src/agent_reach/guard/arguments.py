"""Decides whether arguments are fit for a tool: parse, convert, weed, validate."""

import logging
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import jsonschema_rs

from agent_reach.catalog.outcome import Status, Stop
from agent_reach.catalog.parsing import Unreadable, parse_arguments
from agent_reach.catalog.schema import is_tangled
from agent_reach.catalog.tool import Tool, standard_form
from agent_reach.catalog.wire import signature_line
from agent_reach.config import ReachConfig
from agent_reach.guard.fitting import Fitting
from agent_reach.guard.problems import describe, describe_unknown, field_name

log = logging.getLogger("agent_reach.guard")

MAX_PROBLEMS = 10


class ArgumentCheck:
    def __init__(self, config: ReachConfig) -> None:
        self._config = config
        self._validators: WeakKeyDictionary[Tool, jsonschema_rs.Validator] = WeakKeyDictionary()

    def check(self, tool: Tool, given: object) -> tuple[dict[str, Any], str]:
        """Valid arguments, and a note for the model if some were dropped. Raises `Stop`."""
        fitting = Fitting(tool.parameters, converting=not self._config.strict_schema)
        try:
            arguments = fitting.arguments(parse_arguments(given))
        except Unreadable as reason:
            raise bad_arguments(tool, [f"The arguments cannot be read: {reason}."]) from None
        may_drop = not (self._config.forbid_unexpected_fields or tool.has_side_effects)
        problems = [describe_unknown(unknown) for unknown in fitting.unknown if unknown.meant or not may_drop]
        # pydantic would read 20240102 as seconds since 1970.
        problems += [f"{field_name(path)} must be written as ISO 8601: 2024-01-31." for path in fitting.bare_dates]
        validator = self._validator(tool)
        if not (is_valid := validator.is_valid(arguments)) and is_tangled(tool.parameters):
            problems.append("The arguments do not fit its schema.")
        elif not is_valid:
            for error in islice(validator.iter_errors(arguments), MAX_PROBLEMS + 1):
                problems += describe(error, tool.parameters)
        if problems:
            raise bad_arguments(tool, problems)
        dropped = ", ".join(field_name(unknown.path) for unknown in fitting.unknown[:MAX_PROBLEMS])
        return arguments, dropped and f"Note: {tool.name} has no such parameter and ran without it: {dropped}."

    def _validator(self, tool: Tool) -> jsonschema_rs.Validator:
        if (validator := self._validators.get(tool)) is None:
            validator = self._validators[tool] = _compile(tool)
        return validator


def bad_arguments(tool: Tool, problems: list[str]) -> Stop:
    problems = list(dict.fromkeys(problems))
    lines = [f"- {problem}" for problem in problems[:MAX_PROBLEMS]] + ["- …and more."] * (len(problems) > MAX_PROBLEMS)
    advice = f"Fix the call: {signature_line(tool)}. Ask the user for a value that you do not know."
    return Stop(Status.INVALID, "\n".join([f"{tool.name} did not run.", *lines, advice]))


def _compile(tool: Tool) -> jsonschema_rs.Validator:
    # pydantic's patterns are written in Rust's dialect, and imported ones in JavaScript's.
    derived = tool.handler is not None and tool.handler.schema_is_derived
    patterns = jsonschema_rs.FancyRegexOptions(syntax="engine") if derived else None
    try:
        schema = standard_form(tool.parameters)
        return jsonschema_rs.validator_for(schema, offline=True, validate_formats=False, pattern_options=patterns)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        log.error("The schema of %s cannot be used: %s", tool.key, error)
        reason = str(error).partition("\n")[0]
        raise Stop(Status.FAILED, f"{tool.name} cannot be called, because its schema is broken: {reason}") from None
