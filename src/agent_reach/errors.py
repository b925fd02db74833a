"""What Agent-Reach raises, arranged by what callers catch.

    ReachError
    ├── ConfigError       a setting is unknown or wrong
    ├── DefinitionError   a tool, or a file of tools, cannot be used as written
    ├── ModelError        the model could not be asked
    ├── StateError        the state cannot be opened, read or written
    └── ReachToolError    raised by a tool, for the model to read

A call that fails raises nothing: it returns an `Outcome`.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class ReachError(Exception):
    """The base of every error in this package."""


class ConfigError(ReachError, ValueError):
    """A setting is unknown or has a value that cannot be used."""


class DefinitionError(ReachError, ValueError):
    """A tool, or a file of tools, cannot be used as written."""


class ModelError(ReachError):
    """The model could not be reached, or refused the request."""


class StateError(ReachError):
    """The state cannot be opened, read or written."""


class NewerStateError(StateError):
    """Unlike the others, this does not pass with time."""


class ReachToolError(ReachError):
    """Raise this in a tool to speak to the model, which reads `message` as written.

    `retry=True` marks the failure as transient: the call is tried again where that is safe.
    """

    def __init__(self, message: str, retry: bool = False) -> None:
        super().__init__(message)
        self.message = message
        self.retry = retry


@contextmanager
def needing_extra(extra: str, subject: str) -> Iterator[None]:
    """Around the import of a package that only an extra brings."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f"In a clone of Agent-Reach, run: pip install '.[{extra}]'"
        raise ConfigError(f"{subject} needs the package {error.name}. {advice}") from error


def nearest(name: str, known: Iterable[str], *, cutoff: float = 0.6) -> str | None:
    """The known name that `name` most resembles, whatever the letter case."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = get_close_matches(name[:200].casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, with its leading space; empty when nothing is near."""
    match = nearest(name, known)
    return f" Did you mean {match!r}?" if match else ""


def pasting_hint(text: str) -> str:
    """A sentence to append to a parser's error, if the text bears the marks of having been pasted."""
    if "\x1b" in text:
        return " The file has a terminal's colour codes in it. Remove them."
    if text.lstrip().startswith("```") or text.rstrip().endswith("```"):
        return " The file has a Markdown fence. Keep only what is inside it."
    if "\xa0" in text or "\u3000" in text:
        return " The file has no-break or full-width spaces, which may be the cause. Replace them with plain ones."
    return ""
