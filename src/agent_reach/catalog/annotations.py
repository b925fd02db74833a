"""Resolves a function's annotations where they were written, into types that pydantic can use."""

import inspect
import sys
import typing
from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from types import FrameType, SimpleNamespace, UnionType
from typing import Annotated, Any, get_args, get_origin

import typing_extensions


def defining_function(function: Callable[..., Any]) -> Any:
    """The plain function under any partials, decorators, bound methods and callable instances."""
    inner: Any = inspect.unwrap(function)
    if isinstance(inner, partial):
        return defining_function(inner.func)
    if inspect.ismethod(inner):
        return defining_function(inner.__func__)
    if inspect.isclass(inner):
        return inner.__init__
    return inner if inspect.isroutine(inner) else inspect.unwrap(type(inner).__call__)


class TypeHints:
    """The names that a function's annotations can see."""

    def __init__(self, function: Callable[..., Any]) -> None:
        inner = defining_function(function)
        self._globals: dict[str, Any] = getattr(inner, "__globals__", {})
        self._locals = _enclosing_locals(inner)
        if inspect.ismethod(function):
            self._locals = {**vars(type(function.__self__)), **self._locals}
            self._locals = {name: held for name, held in self._locals.items() if not inspect.isroutine(held)}

    @property
    def namespace(self) -> dict[str, Any]:
        return self._globals | self._locals

    def resolve(self, annotation: Any) -> Any:
        """Raises `NameError` for a name that does not exist at run time."""
        if type(annotation) is type:
            return annotation
        holder = SimpleNamespace(__annotations__={"hint": annotation})
        hint = typing.get_type_hints(holder, self._globals, self._locals, include_extras=True)["hint"]
        return hint if sys.version_info >= (3, 12) else self._with_backported_dicts(hint, {})

    def _with_backported_dicts(self, hint: Any, made: dict[Any, Any]) -> Any:
        # On Python 3.11 pydantic refuses `typing.TypedDict`, and takes only its backport.
        if typing.is_typeddict(hint):
            if hint not in made:
                made[hint] = twin = typing_extensions.TypedDict(hint.__name__, {})  # type: ignore[operator]
                fields = typing.get_type_hints(hint, localns=self._locals or None, include_extras=True)
                twin.__annotations__ = {name: self._with_backported_dicts(held, made) for name, held in fields.items()}
                twin.__required_keys__, twin.__optional_keys__ = hint.__required_keys__, hint.__optional_keys__
                twin.__doc__ = hint.__doc__
            return made[hint]
        arguments = get_args(hint)
        changed = tuple(self._with_backported_dicts(argument, made) for argument in arguments)
        if all(new is old for new, old in zip(changed, arguments, strict=True)):
            return hint
        origin = get_origin(hint)
        if origin is UnionType:
            return reduce(or_, changed)
        return origin[changed if origin is Annotated or len(changed) > 1 else changed[0]]


def _enclosing_locals(function: Any) -> dict[str, Any]:
    """The variables of the functions that `function` was defined in, while they are still running."""
    found: dict[str, Any] = {}
    qualified_name = getattr(function, "__qualname__", "")
    frame: FrameType | None = sys._getframe() if "<locals>" in qualified_name else None
    while frame is not None:
        code = frame.f_code
        if qualified_name.startswith(f"{code.co_qualname}.<locals>.") and frame.f_globals is function.__globals__:
            found = dict(frame.f_locals) | found
        frame = frame.f_back
    return found
