"""The `@register` decorator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, Unpack, overload

from agent_reach.catalog.options import NamedToolOptions
from agent_reach.catalog.registry import Registry, default_registry
from agent_reach.catalog.tool import Tool, with_options
from agent_reach.sources.functions import tool_from_function

F = TypeVar("F", bound=Callable[..., Any])

_loading: ContextVar[tuple[str, Registry] | None] = ContextVar("loading", default=None)


@overload
def register(function: F, /, **options: Unpack[NamedToolOptions]) -> F: ...
@overload
def register(**options: Unpack[NamedToolOptions]) -> Callable[[F], F]: ...
def register(function: Any = None, /, **options: Unpack[NamedToolOptions]) -> Any:
    """Make a function a tool of every `Reach` and `Agent` that was not given its own `tools`.

    The function is returned unchanged. Use it bare, or with options: `@register(risk="high")`.
    """
    if function is None:
        return lambda function: register(function, **options)
    tool = tool_from_function(function, options)
    module = getattr(function, "__module__", None)
    loading = _loading.get()
    if loading is not None:
        loading[1].add(tool, origin_of(function))
    # A module that the file imports runs only once, so its tools must outlast this load.
    if loading is None or module != loading[0]:
        default_registry.add(tool, origin_of(function))
    return function


def as_tool(source: Tool | Callable[..., Any], options: NamedToolOptions) -> Tool:
    """A tool for `Reach.add`. A function keeps the options that it was registered with."""
    if not isinstance(source, Tool):
        source = default_registry.by_code(source) or source
    if isinstance(source, Tool):
        return with_options(source, options) if options else source
    return tool_from_function(source, options)


def origin_of(source: object) -> object:
    """Equal for two runs of one `def`, as in a notebook, and for nothing else."""
    name = getattr(source, "__qualname__", "<lambda>")
    if "<lambda>" in name or hasattr(source, "__self__"):
        return source
    return source.__module__, name


@contextmanager
def collecting(module_name: str) -> Iterator[Registry]:
    """While a file of tools runs, what it registers goes to its loader and not to every `Reach`."""
    token = _loading.set((module_name, registry := Registry()))
    try:
        yield registry
    finally:
        _loading.reset(token)
