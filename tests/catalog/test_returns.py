import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Literal, NamedTuple, NotRequired

import jsonschema_rs
import pytest
from pydantic import BaseModel, Field, computed_field
from typing_extensions import TypedDict

from agent_reach import Tool
from agent_reach.catalog.definitions import typed_signature
from agent_reach.catalog.json import as_json
from agent_reach.catalog.returns import LONG, SHORT, USUAL, return_type
from tests.helpers import echo, tool_of

TEXT = {"type": "string"}


class Order(BaseModel):
    order_id: str = Field(serialization_alias="id")
    total: Decimal
    state: Literal["open", "paid"] = "open"
    due: date | None = None

    @computed_field
    def is_late(self) -> bool:
        return False


class Node(BaseModel):
    children: list["Node"]


class Point(NamedTuple):
    x: int
    y: int = 0


@dataclass
class Trip:
    stops: list[Point]
    tags: frozenset[str] = frozenset()


class Row(TypedDict):
    name: str
    note: NotRequired[str]


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


def type_of(schema, limit=USUAL):
    return return_type(Tool("get", output_schema=schema), limit)


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (str, "a", "string"),
        (None, None, "null"),
        (list[int | None], [1, None], "(integer | null)[]"),
        (dict[int, float], {1: 2.5}, "{[key]: number}"),
        (dict, {}, "object"),
        (tuple[str, int], ("a", 1), "[string, integer]"),
        (Iterator[Row], [{"name": "a"}], "{name: string, note?: string}[]"),
        (Trip, Trip([Point(1)]), "{stops: {x: integer, y: integer}[], tags: string[]}"),
        (Node, Node(children=[Node(children=[])]), "Node{children: Node[]}"),
        (
            list[Order],
            [Order(order_id="1", total=2, due=date(2030, 1, 2))],
            '{id: string, total: string, state: "open" | "paid", due: string | null, is_late: boolean}[]',
        ),
    ],
)
def test_a_functions_type_is_that_of_the_json_of_its_value(hint, value, expected):
    def get() -> hint:
        return value

    tool = tool_of(get)
    assert return_type(tool) == expected
    jsonschema_rs.validate(tool.handler.value_schema(), json.loads(as_json(value)))


def test_a_declared_schema_wins_over_the_annotation():
    def get() -> dict: ...

    assert return_type(tool_of(get, output_schema=record(id=TEXT))) == "{id: string}"


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (record(result={"items": TEXT}), "{result: string[]}"),
        ({"properties": {"a b": {"type": ["null", "string"]}, "名称": {}}}, '{"a b"?: string | null, 名称?: any}'),
        ({"allOf": [record(a=TEXT), record(b=TEXT)]}, "{b: string, a: string}"),
        (
            {"oneOf": [record(ok={"const": True}), record(error=TEXT), TEXT, TEXT]},
            "{ok: true} | {error: string} | string",
        ),
        ({"type": "string", "enum": ["a"], "nullable": True}, '"a" | null'),
        ({"items": {"enum": ["a", "b"]}}, '("a" | "b")[]'),
        ({"enum": [f"code {n}" for n in range(99)]}, "string"),
        ({"type": "array", "items": {"$ref": "#"}}, "any[][]"),
        (record(a={"$ref": "https://example.com/a"}), "{a: any}"),
        (
            record(to={"$ref": "#/$defs/u"}, cc={"$ref": "#/$defs/u"}) | {"$defs": {"u": record(id=TEXT)}},
            "{to: T2{id: string}, cc: T2}",
        ),
        ({"description": "Anything."}, ""),
        ({"type": "object", "properties": ["a"]}, ""),
        ({"anyOf": 5}, ""),
    ],
)
def test_a_schema_is_written_as_a_type(schema, expected):
    assert type_of(schema) == expected


@pytest.mark.parametrize("limit", [SHORT, USUAL, LONG])
def test_a_huge_type_keeps_its_outer_fields_and_says_that_it_is_cut(limit):
    wide = record(**{f"field_{n}": record(inner=TEXT) for n in range(5000)})
    text = type_of(record(items={"items": wide}, total={"type": "integer"}), limit)
    assert text.startswith("{items: {field_0: {…}, field_1: {…}, ")
    assert text.endswith(", …}[], total: integer}")
    assert limit - 20 < len(text) <= limit


def test_unions_that_multiply_at_each_level_are_bounded():
    levels = {
        str(n): {"anyOf": [{"items": {"$ref": f"#/$defs/{n + 1}"}, "maxItems": size} for size in range(8)]}
        for n in range(60)
    }
    text = type_of(record(id=TEXT, tree={"$ref": "#/$defs/0"}) | {"$defs": levels})
    assert text.startswith("{id: string, ")
    assert len(text) <= USUAL


def test_a_typed_signature_has_the_return_type_if_it_is_known():
    assert typed_signature(echo({"id": TEXT}, ["id"], output_schema=TEXT)) == "echo(id: string) -> string"
    assert typed_signature(echo({"id": TEXT})) == "echo(id?: string)"
