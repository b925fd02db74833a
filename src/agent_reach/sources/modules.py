"""Loads the tools of a Python file."""

import inspect
import traceback
from pathlib import Path
from types import ModuleType

from agent_reach.catalog.handler import make_importable, private_name, run_file
from agent_reach.catalog.registry import default_registry
from agent_reach.catalog.tool import Tool
from agent_reach.errors import DefinitionError
from agent_reach.sources.functions import tool_from_function
from agent_reach.sources.register import collecting


def read_module(path: Path) -> list[Tool]:
    """What the file registers or imports as a tool, and its `Tool` objects; failing those, its public functions."""
    make_importable(path.parent)
    with collecting(private_name(path)) as registered:
        try:
            module = run_file(path)
        except (Exception, SystemExit) as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
            place = f"line {lines[-1]}: " if lines else ""
            kind = "" if isinstance(error, DefinitionError) else f"{type(error).__name__}: "
            raise DefinitionError(f"{place}{kind}{error}") from error
    built = [value for value in vars(module).values() if isinstance(value, Tool)]
    tools = list(dict.fromkeys([*registered.tools(), *_imported_tools(module), *built]))
    return tools or _public_functions(module)


def _imported_tools(module: ModuleType) -> list[Tool]:
    """Tools of modules that had already run when the file imported them."""
    values = list(vars(module).values())
    held = {id(value) for value in values}
    modules = {value.__name__ for value in values if isinstance(value, ModuleType)}
    return [
        tool
        for tool in default_registry.tools()
        if tool.handler and (id(tool.handler.code) in held or tool.handler.code.__module__ in modules)
    ]


def _public_functions(module: ModuleType) -> list[Tool]:
    exported = getattr(module, "__all__", None)
    names = exported or [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and name != "main" and getattr(value, "__module__", None) == module.__name__
    ]
    functions = {name: getattr(module, name) for name in names}
    return [
        tool_from_function(function, {"name": name})
        for name, function in functions.items()
        if callable(function) and not inspect.isclass(function)
    ]
