import json
import subprocess
import sys
from dataclasses import dataclass
from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, TypeAdapter, field_validator, model_validator

from tests.helpers import ROOT, echo

LEAF = {"field": "size", "value": 1}
DEEPEST = 30  # a level of a filter is an object and a list


@dataclass
class Leaf:
    field: str
    value: int
    since: date | None = None


class And(BaseModel):
    model_config = ConfigDict(strict=True)
    op: Literal["and"]
    args: list["Filter"]
    _count: int = PrivateAttr(0)

    @model_validator(mode="after")
    def count(self):
        self._count = len(self.args)
        return self


class Or(BaseModel):
    op: Literal["or"]
    args: list["Filter"]
    at_least: int = Field(1, alias="atLeast")


class Not(BaseModel):
    op: Literal["not"]
    args: list["Filter"]

    @field_validator("args")
    @classmethod
    def has_one(cls, args):
        if len(args) != 1:
            raise ValueError("it takes one condition")
        return args


Filter = And | Or | Not | Leaf


class Match(BaseModel, extra="forbid"):
    key: str
    value: bool | int | str


class HasId(BaseModel, extra="forbid"):
    has_id: list[int | str]


class Clauses(BaseModel, extra="forbid"):
    """A filter without tags, like those of Qdrant and Elasticsearch."""

    must: "list[Condition] | Condition | None" = None
    should: "list[Condition] | Condition | None" = None


Condition = Match | HasId | Clauses


class Sum(BaseModel):
    op: str
    args: list["Sum | Product | Leaf"]


class Product(Sum):
    pass


def find(where: Filter):
    return where


def search(where: Clauses):
    return "found"


def nested(leaf, depth):
    for level in range(depth):
        leaf = {"op": ["and", "or", "not"][level % 3], "args": [leaf]}
    return leaf


def clauses(leaf, depth):
    for level in range(depth):
        leaf = {["must", "should"][level % 2]: [leaf, {"key": "city", "value": "Oslo"}]}
    return leaf


def problems(outcome):
    assert outcome.status == "invalid"
    return [line.removeprefix("- ") for line in outcome.text.splitlines() if line.startswith("- ")]


@pytest.mark.parametrize("depth", [8, DEEPEST])
@pytest.mark.parametrize(
    ("leaf", "complaint"),
    [
        (LEAF | {"value": "many"}, """.value' must be of type integer; got "many"."""),
        ({"field": "size"}, ".value' is required and missing"),
        (LEAF | {"since": "2024-02-30"}, ".since' is wrong: Input should be a valid date"),
        ({"op": "not", "args": [LEAF, LEAF]}, ".args' is wrong: Value error, it takes one condition"),
    ],
)
def test_the_wrong_leaf_of_a_deep_filter_is_named(make, leaf, complaint, depth):
    (problem,) = problems(make(find).call("find", {"where": nested(leaf, depth - 1)}))
    assert problem.startswith("'where" + ".args[0]" * (depth - 1) + complaint)


def test_a_deep_filter_gives_the_objects_that_pydantic_would(make):
    where = nested({"op": "or", "atLeast": 2, "args": [LEAF | {"since": "2024-02-29"}]}, 8)
    assert make(find).call("find", {"where": where}).value == TypeAdapter(Filter).validate_json(json.dumps(where))


def test_a_valid_filter_may_be_as_deep_as_any_arguments(make):
    where = make(find).call("find", {"where": nested(LEAF, DEEPEST)}).value
    for _ in range(DEEPEST):
        (where,) = where.args
    assert where == Leaf("size", 1)


def test_a_filter_without_tags_may_be_deep_and_long(make):
    reach = make(search)
    assert reach.call("search", {"where": clauses({"has_id": list(range(10_000))}, DEEPEST)}).value == "found"
    (problem,) = problems(reach.call("search", {"where": clauses({"key": [], "value": 1}, DEEPEST)}))
    assert problem.endswith(".must[0].key' must be of type string; got [].")


def test_members_that_nothing_tells_apart_are_refused_when_deep(make):
    def calculate(term: Sum):
        return "done"

    reach = make(calculate)
    assert reach.call("calculate", {"term": nested(LEAF, 12)}).value == "done"
    assert "too complex to check" in problems(reach.call("calculate", {"term": nested(LEAF, DEEPEST)}))[0]


@pytest.mark.parametrize("keyword", ["anyOf", "oneOf", "allOf"])
def test_the_wrong_leaf_is_named_in_an_imported_schema(make, keyword):
    node = {"$ref": "#/$defs/node"}
    member = {"properties": {"op": {}, "args": {"items": node}, "value": {"type": "integer"}}}
    reach = make(echo({"where": node}, extra={"$defs": {"node": {keyword: [member] * 3}}}))
    (problem,) = problems(reach.call("echo", {"where": nested({"value": "many"}, DEEPEST)}))
    assert problem == "'where" + ".args[0]" * DEEPEST + """.value' must be of type integer; got "many"."""


@pytest.mark.parametrize(("pattern", "complaint"), [("^(a+)+$", "does not match"), (r"^(a*)*\1$", "too many steps")])
def test_a_pattern_that_backtracks_is_answered(make, pattern, complaint):
    reach = make(echo({"code": {"pattern": pattern}}, extra={"patternProperties": {pattern: {}}}, risk="medium"))
    assert complaint in problems(reach.call("echo", {"code": "a" * 60 + "!"}))[0]
    assert reach.call("echo", {"code": "a" * 60, "a" * 60: 1}).status == "ok"


def test_a_field_name_is_not_matched_by_backtracking(make):
    reach = make(echo({}, extra={"patternProperties": {"^(a+)+$": {}}}, risk="medium"))
    assert "is not a parameter" in problems(reach.call("echo", {"a" * 60 + "!": 1}))[0]


def test_huge_integers_that_are_nearly_equal_are_limited_where_items_must_be_unique(make):
    reach = make(echo({"ids": {"uniqueItems": True}}))
    assert reach.call("echo", {"ids": [10**40 + n for n in range(20)]}).status == "ok"
    assert "too complex to check" in problems(reach.call("echo", {"ids": [10**40 + n for n in range(400)]}))[0]


def test_a_schema_that_nests_unevaluated_properties_too_deeply_is_refused(make):
    def status(levels):
        schema = {}
        for _ in range(levels):
            schema = {"allOf": [schema], "unevaluatedProperties": False}
        return make(echo({"v": schema})).call("echo", {"v": {}}).status

    assert [status(6), status(7)] == ["ok", "failed"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the caps on memory and CPU time need Linux")
def test_every_call_with_a_generated_schema_is_answered_under_caps_on_memory_and_time():
    command = [sys.executable, ROOT / "tests/guard/generated_calls.py", "20"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout).keys() >= {"ok", "invalid"}
