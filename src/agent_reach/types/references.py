"""The form in which an argument refers to a stored result, and how its value is kept from the model afterwards."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from agent_reach.text import compact_json

PREFIX = "@reach-result:"
"""Begins a reference. A result's id follows, and then optionally `#` and a JMESPath expression."""

OFFER = "To give a tool all of it, use the argument "
"""The words before a reference in a notice. They tell a notice that is passed on from a misplaced reference."""

_WRITTEN = "\0written"  # among a call's stored arguments
_SHORTEST_HIDDEN = 8  # a shorter value may occur in a message by chance
_LONGEST_EDIT_SHOWN = 200


class Substituted(dict[str, Any]):
    """Arguments in which the parameters that `written` names hold their values already, and are left as they are.

    `written` has each of those parameters as the caller wrote it, with its references.
    """

    def __init__(self, arguments: Mapping[str, Any], written: Mapping[str, Any]) -> None:
        super().__init__(arguments)
        self.written = {name: value for name, value in written.items() if name in arguments}


def as_written(
    arguments: Mapping[str, Any], written: Mapping[str, Any], asked: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return arguments for a model to read, with references in place of their values.

    `asked` holds the values that were substituted, if an approver may have changed them since.
    """
    shown = dict(arguments)
    for name in written.keys() & shown.keys():
        if asked is None or asked.get(name) == shown[name]:
            shown[name] = written[name]
        elif len(compact_json(shown[name])) > _LONGEST_EDIT_SHOWN:
            shown[name] = f"(an edited copy of {compact_json(written[name])})"
    return shown


def without_values(text: str, arguments: Mapping[str, Any], written: Mapping[str, Any]) -> str:
    """Return an error message with a reference wherever it quotes the whole value of one."""
    for reference, value in _substitutions(written, arguments):
        forms = [compact_json(value), json.dumps(value), repr(value), str(value).strip()]
        for form in forms if len(forms[-1]) >= _SHORTEST_HIDDEN else ():
            text = text.replace(form, reference)
    return text


def stored_arguments(arguments: Mapping[str, Any], written: Mapping[str, Any]) -> str:
    """Return arguments as the ledger keeps them, together with the references that they were written with."""
    return json.dumps({**arguments, _WRITTEN: written} if written else arguments)


def restored_arguments(stored: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the two parts that `stored_arguments` was given."""
    arguments = json.loads(stored)
    return arguments, arguments.pop(_WRITTEN, {})


def _substitutions(written: Any, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(written, str) and written.lstrip().startswith(PREFIX):
        yield written, value
    elif isinstance(written, Mapping) and isinstance(value, Mapping):
        for name in written.keys() & value.keys():
            yield from _substitutions(written[name], value[name])
    elif isinstance(written, list) and isinstance(value, list):
        for pair in zip(written, value, strict=False):
            yield from _substitutions(*pair)
