import pytest

from tests.programs.shop import run

# Each is compared with what CPython gives. They share a program, since each program starts a process.
EXPRESSIONS = [
    r're.sub(r"(\d+)-(\d+)", r"\1年\2月", "到 2026-3")',
    r're.sub("(a)(b)", r"\1_\2\n\t\\n\g<1>0$1", "ab ab", count=1)',
    r're.sub("^A", "-", "a\na", flags=re.I | re.M)',
    r're.sub(r"\d+", lambda match: str(int(match.group()) * totals["b"]), "共1元, 22元")',
    r're.compile("(a)", re.I).sub(r"\1x", re.sub("b", "A", "ab"))',
    r're.compile(re.compile("x").sub("a", "x")).sub(lambda match: "b", "aaa", 2)',
    "next((n for n in [1, 2, 3] if n > 1), None)",
    "next((n for n in [] if n), 0) + next(n for n in [4]) + next(iter([1]))",
    '["中", max(totals, key=totals.get), sorted(["b", "A", "C"], key=str.lower)]',
    'list(map(str.strip, [" a"])) + list(map(totals.get, "ab")) + list(filter(str.isdigit, "a1"))',
    'f"{max(totals, key=totals.get)}"',
    'dict(key=re.I) == {"key": re.I}',
    "[sum + id for sum, id in [(1, 2)]]",
]


def test_everyday_expressions_give_what_cpython_gives(reach):
    setup, expressions = 'import re\ntotals = {"a": 1, "b": 2}\n', "[\n" + ",\n".join(EXPRESSIONS) + "]"
    names = {}
    exec(f"{setup}expected = {expressions}", names)
    outcome = run(reach, setup + expressions)
    assert outcome.value == names["expected"], outcome.text


def test_a_program_may_assign_to_the_name_of_a_builtin(reach):
    code = 'import re\ntype, list = "a", "b"\nre.sub(type, lambda match: list, "aa")'
    assert run(reach, code).value == "bb"


def test_an_f_string_may_hold_its_own_quote_and_a_backslash(reach):
    code = 'row = {"a": 1}\n' + r'[f"{row["a"]}-{id}{"\n".join("xy")}{max(row, key=row.get)}" for id in [7]]'
    assert run(reach, code).value == ["1-7x\nya"]


@pytest.mark.parametrize(
    "code", ["```python\nx = next(n for n in [0])\n1 / x\n```\n", "\n    x = next(n for n in [0])\n    1 / x\n"]
)
def test_a_fence_or_indentation_around_a_program_is_ignored_and_its_lines_keep_their_numbers(reach, code):
    assert "Line 3: 1 / x\nZeroDivisionError" in run(reach, code).text
