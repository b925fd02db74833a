"""Reads the code of a step that is a program, to find the names and the tools that it uses. Nothing is run."""

import ast
import builtins
import keyword
import warnings
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

from agent_reach.errors import DefinitionError
from agent_reach.programs.sandbox import MAX_CODE_CHARACTERS

_PROVIDED = {"call_tool", "asyncio", "json"}  # every program has these


class Uses(NamedTuple):
    """The names that a program reads as `values`, `calls` as functions and `binds`, and the `tools` that it names."""

    values: set[str]
    calls: set[str]
    binds: set[str]
    tools: set[str]


def python_name(name: str) -> str:
    """Return how a program spells a name of the plan: `my-orders` as `my_orders`, and `from` as `from_`."""
    return name.replace("-", "_") + ("_" if keyword.iskeyword(name) else "")


def inputs_of(code: str, names: Collection[str]) -> dict[str, str]:
    """Return those of the plan's `names` that a program may read, by their names in Python.

    One that the program also assigns counts, as in `orders = orders[:5]`. One that it only calls does not, since no
    value of a plan is a function.
    """
    spelt = {python_name(name): name for name in names} | {name: name for name in names if python_name(name) == name}
    return {name: spelt[name] for name in sorted(uses_of(code).values & spelt.keys() - _PROVIDED)}


def undefined_in(code: str, names: Collection[str]) -> list[str]:
    """Return the names that a program reads and nothing defines. Raises `DefinitionError` for other mistakes."""
    uses, own = uses_of(code), set(map(python_name, names))
    if clashes := sorted(own & uses.values & (uses.calls | _PROVIDED) - uses.binds):
        raise DefinitionError(f"{clashes[0]!r} names both a value of the plan and a part of Python. Rename the value.")
    defined = uses.binds | _PROVIDED | set(dir(builtins))
    if unknown := sorted(uses.calls - defined):
        advice = 'To call a tool, write await call_tool("name", {...}).'
        raise DefinitionError(f"its code calls {unknown[0]!r}, which it does not define. {advice}")
    return sorted(uses.values - defined - own)


@lru_cache(maxsize=256)
def uses_of(code: str) -> Uses:
    """Return what a program uses, in any of its scopes. Raises `DefinitionError` if it is not valid Python."""
    uses, functions = Uses(set(), set(), set(), set()), set[ast.AST]()
    for node in _without_annotations(_parse(code)):
        match node:
            case ast.Call(ast.Name(name) as function, arguments):
                functions.add(function)
                uses.calls.add(name)
                if name == "call_tool" and arguments and isinstance(tool := arguments[0], ast.Constant):
                    uses.tools.add(str(tool.value))
            case ast.Name(name, ast.Load()) if node not in functions:
                uses.values.add(name)
            case ast.AugAssign(ast.Name(name)):
                uses.values.add(name)
            case ast.Name(name, ast.Store()) | ast.arg(name):
                uses.binds.add(name)
            case ast.alias(name, renamed):
                uses.binds.add(renamed or name.partition(".")[0])
            case ast.Set([ast.Set()]):  # which always fails, since a set cannot hold a set
                raise DefinitionError(f"line {node.lineno} of its code has {{{{…}}}}. In code, write the name alone.")
            case _:  # a function, a class, an exception or a pattern
                uses.binds.update(filter(None, (getattr(node, key, None) for key in ("name", "rest"))))
    return uses


def _parse(code: str) -> ast.Module:
    if len(code) > MAX_CODE_CHARACTERS:
        raise DefinitionError(f"its code has more than {MAX_CODE_CHARACTERS:,} characters.")
    try:
        with warnings.catch_warnings(action="ignore"):  # such as for "\d"
            return ast.parse(code)
    except SyntaxError as error:
        advice = " In code, write a name without {{…}}." if "{{" in (error.text or "") else ""
        raise DefinitionError(f"line {error.lineno} of its code is not valid Python: {error.msg}.{advice}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise DefinitionError(f"its code cannot be read: {error or 'it nests too deeply'}.") from None


def _without_annotations(tree: ast.AST) -> Iterator[ast.AST]:
    """Yield each node before its children. The sandbox does not evaluate annotations."""
    nodes = [tree]
    while nodes:
        yield (node := nodes.pop())
        annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
        nodes += (child for child in ast.iter_child_nodes(node) if child is not annotation)
