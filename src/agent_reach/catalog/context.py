"""Who a request is made for."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Context:
    """The caller, as your application knows them. The model never sees or sets it.

    A tool receives it through a parameter annotated `Context`.
    """

    user: str | None = None
    scopes: Collection[str] = frozenset()
    data: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        scopes = [self.scopes] if isinstance(self.scopes, str) else self.scopes
        object.__setattr__(self, "scopes", frozenset(scopes or ()))
        if self.data is None:
            object.__setattr__(self, "data", {})


class Owner(NamedTuple):
    """Whose history, repeats and stored results these are. An empty part means that none was given."""

    user: str = ""
    conversation: str = ""


@dataclass(frozen=True, slots=True)
class Caller:
    """A context and the conversation that it acts in."""

    context: Context
    owner: Owner

    @classmethod
    def of(cls, context: Context | None, conversation: str | None) -> "Caller":
        if context is None:
            context = _NOBODY
        elif not isinstance(context, Context):
            raise TypeError(f"context must be a Context, not {type(context).__name__}.")
        return cls(context, Owner(_as_key(context.user), _as_key(conversation)))


def _as_key(value: object) -> str:
    return "" if value is None else str(value)


_NOBODY = Context()
