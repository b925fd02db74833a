"""Gives each operation its name, description and risk."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Sequence

from agent_reach.catalog.naming import joined
from agent_reach.catalog.options import ToolOptions
from agent_reach.catalog.registry import BUILT_IN_NAMES
from agent_reach.catalog.risk import read_risk
from agent_reach.catalog.words import split_words
from agent_reach.sources.openapi.document import METHODS, Operation, prose

_LONGEST_NAME = 160


def names_of(operations: Sequence[Operation], source: str) -> list[str]:
    """Operations that would share a name all get a longer one, so none depends on the document's order."""
    names = list(map(_own_name, operations))
    if not source:
        names = [f"api_{name}" if name in BUILT_IN_NAMES else name for name in names]
    names = _told_apart(names, operations, lambda operation: _from_route(operation)[:60])
    names = _told_apart(names, operations, _digest)
    return [joined(source, name) if source else name for name in names]


def description_of(operation: Operation) -> str:
    summary, details = (prose(operation.own, key) for key in ("summary", "description"))
    if not (summary or details):
        summary, details = (prose(operation.shared, key) for key in ("summary", "description"))
    # A generated summary only repeats the name, and would become the tool's one line.
    if details and (details.startswith(summary) or _words(summary) == _words(_own_name(operation))):
        summary = ""
    notice = "Deprecated." * (operation.own.get("deprecated") is True)
    return "\n\n".join(filter(None, [summary, notice, details] if summary else [details or operation.label, notice]))


def options_of(operation: Operation) -> ToolOptions:
    """POST is the method for everything, so there the name may raise the risk."""
    options: ToolOptions = {"risk": "low" if operation.only_reads else "medium"}
    if operation.method == "DELETE" or (operation.method == "POST" and read_risk(_own_name(operation)).risk == "high"):
        options["risk"] = "high"
    if operation.method in ("PUT", "DELETE"):
        options["idempotent"] = True
    if operation.own.get("deprecated") is True:
        options["priority"] = "low"
    return options


def _own_name(operation: Operation) -> str:
    written = prose(operation.own, "operationId")
    # FastAPI appends the path and the method to the name of the function.
    route = re.sub(r"\W", "_", operation.path)
    stem, _, method = written.rpartition("_")
    if method in METHODS and stem.endswith(route):
        written = stem.removesuffix(route)
    is_plain = re.fullmatch(r"[\w-]+", written) and "__" not in written
    return (written if is_plain else _snake(written) or _from_route(operation))[:_LONGEST_NAME]


def _from_route(operation: Operation) -> str:
    return _snake(f"{operation.method.lower()}/{operation.path.replace('{', '/by_')}")


def _digest(operation: Operation) -> str:
    return hashlib.sha256(operation.label.encode(errors="replace")).hexdigest()[:8]


def _told_apart(names: list[str], operations: Sequence[Operation], suffix: Callable[[Operation], str]) -> list[str]:
    counts = Counter(names)
    return [
        name if counts[name] == 1 or name == suffix(operation) else f"{name}_{suffix(operation)}"
        for name, operation in zip(names, operations, strict=True)
    ]


def _snake(text: str) -> str:
    return re.sub(r"[\W_]+", "_", text).strip("_")


def _words(text: str) -> list[str]:
    return [word.lower() for word in split_words(text)]
