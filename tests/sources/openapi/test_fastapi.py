"""Real applications under uvicorn, called through their own documents."""

import asyncio
import runpy
from enum import StrEnum
from typing import Annotated, Literal

import pytest
from fastapi import Body, Cookie, Depends, FastAPI, Form, Header, HTTPException, Query, UploadFile
from fastapi.security import HTTPBasic, HTTPBasicCredentials, OAuth2PasswordBearer
from pydantic import BaseModel, Field

from agent_reach import Agent, ReachConfig
from tests.helpers import ROOT, run_reach, write
from tests.model_server import calls
from tests.sources.openapi.servers import running

LIBRARY = ROOT / "examples" / "api"
app = FastAPI()


class Size(StrEnum):
    SMALL = "small"
    LARGE = "large"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(gt=0)


class Dog(BaseModel):
    kind: Literal["dog"]
    size: Size


class Folder(BaseModel):
    name: str
    folders: list["Folder"] = []


@app.get("/items/{item_id}")
def read_item(
    item_id: str,
    tags: Annotated[list[str] | None, Query()] = None,
    fresh: bool = False,
    x_trace: Annotated[str | None, Header()] = None,
    theme: Annotated[str | None, Cookie()] = None,
):
    """Read one item."""
    return {"item_id": item_id, "tags": tags, "fresh": fresh, "x_trace": x_trace, "theme": theme}


@app.get("/items/{item_id}/costs")
def read_costs(item_id: str):
    return "costs"


@app.get("/files/{path:path}")
def read_file(path: str):
    return path


@app.get("/tasks/{task_id}")
def get_task(task_id: int):
    raise HTTPException(404, "No such task.")


@app.post("/pets")
def adopt(pet: Annotated[Cat | Dog, Body(discriminator="kind")]):
    return pet


@app.put("/folders")
def save_folder(folder: Folder | None = None):
    return folder


@app.post("/forms")
def fill_form(name: Annotated[str, Form()], sizes: Annotated[list[Size], Form()]):
    return [name, sizes]


@app.post("/uploads")
async def upload(file: UploadFile, note: Annotated[str, Form()]):
    return [(await file.read()).decode(), note]


@app.get("/basic")
def basic(given: Annotated[HTTPBasicCredentials, Depends(HTTPBasic())]):
    return [given.username, given.password == "pass:word-123"]


@app.get("/bearer")
def bearer(token: Annotated[str, Depends(OAuth2PasswordBearer("/token"))]):
    return token == "token-456"


@pytest.fixture(scope="module")
def url():
    with running(app) as url:
        yield url


@pytest.fixture
def reach(make, url):
    return make(f"{url}/openapi.json")


@pytest.fixture
def library(closing, monkeypatch):
    monkeypatch.setenv("LIBRARY_KEY", "a-long-secret")
    return closing(running(runpy.run_path(str(LIBRARY / "library.py"))["app"]))


def test_tools_are_named_and_described_as_the_functions_are(reach):
    assert {"read_item", "save_folder", "api_get_task"} <= set(reach.tools)
    assert reach.tools["read_item"].description == "Read one item."


def test_parameters_of_every_place_arrive(reach):
    given = {"item_id": "茶 & 50%?#", "tags": ["a,b", "c&d=e"], "fresh": True, "theme": "dark"}
    assert reach.call("read_item", given | {"x-trace": "t 1"}).value == given | {"x_trace": "t 1"}


@pytest.mark.parametrize(
    ("name", "arguments", "value"),
    [
        ("adopt", {"body": {"kind": "dog", "size": "small"}}, {"kind": "dog", "size": "small"}),
        (
            "save_folder",
            {"name": "a", "folders": [{"name": "b"}]},
            {"name": "a", "folders": [{"name": "b", "folders": []}]},
        ),
        ("save_folder", {}, None),
        ("fill_form", {"name": "a+b &c", "sizes": ["small", "large"]}, ["a+b &c", ["small", "large"]]),
        ("upload", {"file": "第一行\n", "note": "n"}, ["第一行\n", "n"]),
        ("read_file", {"path": "docs/a b.md"}, "docs/a b.md"),
    ],
)
def test_bodies_and_paths_arrive(reach, name, arguments, value):
    outcome = reach.call(name, arguments)
    assert outcome.status == "ok"
    assert outcome.value == value


def test_the_guard_knows_the_applications_limits(reach):
    assert "greater than 0" in reach.call("adopt", {"body": {"kind": "cat", "lives": 0}}).text


def test_a_slash_does_not_reach_another_route(reach):
    outcome = reach.call("read_item", {"item_id": "1/costs"})
    assert outcome.status == "invalid"
    assert "another operation" in outcome.text


def test_the_model_reads_the_applications_complaint(reach):
    outcome = reach.call("api_get_task", {"task_id": 1})
    assert outcome.status == "failed"
    assert outcome.value == {"detail": "No such task."}
    assert "HTTP 404" in outcome.text


def test_basic_and_oauth2_credentials_are_accepted(make, url, monkeypatch):
    monkeypatch.setenv("PASSWORD", "pass:word-123")
    monkeypatch.setenv("TOKEN", "token-456\n")
    reach = make()
    reach.load(f"{url}/openapi.json", credentials={"HTTPBasic": "ann:${PASSWORD}", "OAuth2PasswordBearer": "${TOKEN}"})
    assert reach.call("basic").value == ["ann", True]
    assert reach.call("bearer").value is True


def test_calls_work_from_one_loop_after_another(reach):
    async def read_several():
        outcomes = await asyncio.gather(*(reach.acall("read_file", {"path": f"f{n}"}) for n in range(5)))
        return [outcome.value for outcome in outcomes]

    assert asyncio.run(read_several()) == [f"f{n}" for n in range(5)]
    assert asyncio.run(reach.acall("read_file", {"path": "g"})).value == "g"


@pytest.mark.parametrize("is_served", [True, False])
def test_the_example_is_searched_and_changed(make, library, is_served):
    reach, place = make(), f"{library}/openapi.json" if is_served else LIBRARY / "library.yaml"
    reach.load(place, base_url=library, credentials={"key": "${LIBRARY_KEY}"})
    assert reach.call("lend_book", {"book_id": 2, "member": "Ann"}).value["title"] == "Middlemarch"
    parked = reach.call("discard_book", {"book_id": 2})
    assert parked.status == "needs_approval"
    assert len(reach.call("search_books", {"text": "eliot"}).value) == 1
    assert reach.approve(parked.id).status == "ok"
    assert reach.call("search_books", {"text": "eliot"}).value == []


def test_a_model_uses_the_api_and_never_sees_its_key(closing, server, library):
    agent = closing(Agent(ReachConfig(base_url=server.url, encoder="keywords"), []))
    agent.reach.load(f"{library}/openapi.json", credentials={"key": "${LIBRARY_KEY}"})
    server.script = [calls("search_books", {"text": "austen"}), "We have Persuasion."]
    agent.chat("Which books by Austen does the library have?")
    assert "Persuasion" in server.texts("tool")[0]
    assert "a-long-secret" not in str(server.requests)


@pytest.mark.slow
def test_the_command_line_takes_an_api_from_reach_toml(library):
    write("reach.toml", f'[apis.lib]\ndocument = "{library}/openapi.json"\ncredentials.key = "${{LIBRARY_KEY}}"')
    result = run_reach("call", "lib__search_books", '{"text": "austen"}')
    assert "Persuasion" in result.stdout, result.stderr
