"""Rewrites everyday Python that Monty rejects, or for which it silently gives another value than CPython.

No line of a program moves, so that an error still names the line that the model wrote. This runs in the interpreter's
process, and imports nothing of Agent-Reach.
"""

import ast
import builtins
import re
import textwrap
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

_FENCED = re.compile(r"(\s*)```\w*[ \t\r]*(\n.*\n)[ \t]*```\s*", re.DOTALL)
_INDENTED = re.compile(r"(?:[ \t\r]*\n)*[ \t]+\S")
_F_STRING = re.compile(r"""\b(?:r?f|fr)(["'])(?!\1)(?:\{[^{}\n]*\}|\\.|(?!\1)[^\\\n])*+\1""")
_FIELD = re.compile(r"\{[^{}\n]*\}")
# A program shares its globals with this code, and may well assign to `type` or `next`.
_PRELUDE = r"""
import asyncio, json
import re as _reach_re

_reach_next, _reach_type = next, type

async def _reach_or_error(awaitable):
    try:
        return await awaitable
    except Exception as error:
        return error

def _reach_gather(*awaitables, return_exceptions=False):
    return asyncio.gather(*[_reach_or_error(each) if return_exceptions else each for each in awaitables])

def _reach_first(items, *default):
    return _reach_next(iter(items), *default)

def _reach_replace_matches(pattern, repl, string, count=0):
    if isinstance(repl, str):
        if "\\" in repl:
            repl = _reach_replace_matches(_reach_re.compile(r"\\(\d\d?|.)"), _reach_escape, repl)
        return pattern.sub(repl, string, count)
    parts, end = [], 0
    for match in [*pattern.finditer(string)][: count or None]:
        parts += [string[end : match.start()], repl(match)]
        end = match.end()
    return "".join(parts) + string[end:]

def _reach_escape(match):
    letter = match.group(1)
    if letter.isdigit():
        return "\\g<" + letter + ">"
    return {"n": "\n", "r": "\r", "t": "\t"}.get(letter, match.group(0))

def _reach_sub(pattern, repl, string, count=0, flags=0):
    return _reach_replace_matches(_reach_re.compile(pattern, flags), repl, string, count)

def _reach_sub_of(owner):
    if isinstance(owner, _reach_re.Pattern):
        return lambda *args, **kwargs: _reach_replace_matches(owner, *args, **kwargs)
    if _reach_type(owner) is _reach_type(_reach_re):
        return _reach_sub
    return lambda *args, **kwargs: owner.sub(*args, **kwargs)
"""


class _Rewrite(NamedTuple):
    """Puts `before` and `after` around an expression, whose source must end with `tail`. The tail is dropped."""

    node: ast.expr
    before: str
    tail: str
    after: str


def adapt(code: str) -> tuple[str, str]:
    """Return the code to run before a program, and the program as Monty should run it."""
    code = _unwrapped(code.encode(errors="replace").decode())
    nodes = _nodes_of(code)
    rewrites = [each for node in nodes if isinstance(node, ast.Call) for each in _rewrites_of(node)]
    return _PRELUDE + _globals_for_builtins(nodes), _rewritten(code, rewrites)


def _unwrapped(code: str) -> str:
    """Remove a Markdown fence around the whole program, and indentation that all its lines share."""
    if fenced := _FENCED.fullmatch(code):
        code = fenced[1] + fenced[2]
    return textwrap.dedent(code) if _INDENTED.match(code) else code


def _nodes_of(code: str) -> list[ast.AST]:
    for source in (code, _F_STRING.sub(_as_before_python_3_12, code)):
        try:
            return list(ast.walk(ast.parse(source)))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
    return []  # Monty will say what is wrong


def _as_before_python_3_12(f_string: re.Match[str]) -> str:
    """Monty allows a backslash or the string's own quote in a field. Python 3.11 gets a stand-in of the same length."""
    stand_ins = str.maketrans({f_string[1]: "'" if f_string[1] == '"' else '"', "\\": " "})
    return _FIELD.sub(lambda field: field[0].translate(stand_ins), f_string[0])


def _rewrites_of(call: ast.Call) -> Iterator[_Rewrite]:
    match call:
        case ast.Call(ast.Attribute(ast.Name("asyncio"), "gather"), keywords=[_, *_]):  # it lacks `return_exceptions`
            yield _Rewrite(call.func, "", "asyncio.gather", "_reach_gather")
        case ast.Call(ast.Name("next"), [ast.GeneratorExp(), *_]):  # a generator expression is a list in Monty
            yield _Rewrite(call.func, "", "next", "_reach_first")
        case ast.Call(ast.Attribute(attr="sub")):  # it takes no function, drops `\1x`, and leaves `\n` as it is
            yield _Rewrite(call.func, "_reach_sub_of(", ".sub", ")")
        case ast.Call(ast.Name("map" | "filter"), [ast.Attribute() as method, _]):
            yield _as_lambda(method)
    for keyword in call.keywords:
        if keyword.arg == "key" and isinstance(keyword.value, ast.Attribute) and _takes_a_key_function(call):
            yield _as_lambda(keyword.value)


def _takes_a_key_function(call: ast.Call) -> bool:
    name = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
    return name in ("sorted", "sort", "min", "max", "groupby")


def _as_lambda(method: ast.Attribute) -> _Rewrite:
    """Monty can call a method of a built-in type, such as `totals.get` or `str.lower`, but cannot pass it on."""
    if isinstance(method.value, ast.Name) and method.value.id == "str":
        return _Rewrite(method, "(lambda _item: ", f"str.{method.attr}", f"_item.{method.attr}())")
    return _Rewrite(method, "(lambda _item: ", method.attr, f"{method.attr}(_item))")


def _rewritten(code: str, rewrites: list[_Rewrite]) -> str:
    source = code.encode()  # the tree's columns count bytes
    line_starts = [0, 0, *accumulate(map(len, source.splitlines(keepends=True)))]
    edits = []
    for node, before, tail, after in rewrites:
        start = line_starts[node.lineno] + node.col_offset
        end = line_starts[node.end_lineno or 0] + (node.end_col_offset or 0)
        if source.endswith(tail.encode(), start, end):
            edits += [(start, start, before), (end - len(tail.encode()), end, after)]
    # From the last to the first. Of two that start together, the outer was found first, and must end up in front.
    for start, end, text in sorted(edits, key=lambda edit: edit[:2])[::-1]:
        source = source[:start] + text.encode() + source[end:]
    return source.decode()


def _globals_for_builtins(nodes: list[ast.AST]) -> str:
    """In `[id for id in ids]`, Monty takes `id` for the builtin, unless it is also a global. This code makes it one."""
    targets = [part for node in nodes if isinstance(node, ast.comprehension) for part in ast.walk(node.target)]
    names = {part.id for part in targets if isinstance(part, ast.Name) and hasattr(builtins, part.id)}
    return "".join(f"try:\n    {name} = {name}\nexcept NameError:\n    pass\n" for name in sorted(names))
