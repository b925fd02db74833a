"""With code mode, bulk data from the real filesystem server does not pass through the model."""

import json
from pathlib import Path

import pytest

from tests.gateways import MODES, answering, on_stdio, talk
from tests.mcp_servers import config
from tests.real.file_tasks import (
    COPY,
    LOG,
    ORIGINAL,
    Transcript,
    copy_program,
    count_tokens,
    search_program,
    write_files,
)

pytestmark = pytest.mark.real

BUDGET = 1000
WORK = Path("work")


@pytest.fixture
def errors():
    WORK.mkdir()
    return write_files(WORK)


@pytest.fixture
def options(errors, node_modules, encoder, state, monkeypatch):
    monkeypatch.setenv("REACH_CODE_MODE", "1")
    monkeypatch.setenv("REACH_SERVER_WAIT", "60")
    servers = config(files={"command": str(node_modules / ".bin/mcp-server-filesystem"), "args": [str(WORK)]})
    return ["--tools", servers, "--state", state]


async def having_listed(client, *needed):
    """The list must tell a model all that the programs rely on, or a search would have to be counted too."""
    listed = {tool.name: tool for tool in (await client.list_tools()).tools}
    assert "run_code" in listed
    directory = listed["find_tools"].input_schema["properties"]["query"]["description"].splitlines()
    for signature in needed:
        assert any(line.startswith(signature) and "-> {content: string}" in line for line in directory)
    return Transcript(client)


async def start_copying(client):
    model = await having_listed(client, "files__read_text_file(path", "files__write_file(path,content)")
    await model.call("run_code", code=copy_program("files__"))
    return model


def assert_copied_cheaply(model):
    original = (WORK / ORIGINAL).read_bytes()
    assert (WORK / COPY).read_bytes() == original
    assert not model.last_result.is_error
    assert f"Successfully wrote to {COPY}" in model.entries[-1]
    assert model.tokens < BUDGET < count_tokens(original.decode()) / 4


def test_the_errors_of_a_log_are_found_without_reading_it(options, errors):
    async def conversation(client):
        model = await having_listed(client, "files__read_text_file(path")
        assert json.loads(await model.call("run_code", code=search_program("files__"))) == errors
        return model.tokens

    assert talk(on_stdio(*options), conversation) < BUDGET < count_tokens((WORK / LOG).read_text("utf-8")) / 10


@pytest.mark.parametrize("mode", MODES)
def test_a_copy_is_approved_in_a_dialog_that_shows_its_content_to_the_person_alone(options, mode):
    asked = []
    model = talk(on_stdio(*options), start_copying, mode=mode, elicitation_callback=answering("accept", asked))
    assert_copied_cheaply(model)
    (question,) = asked
    assert question.startswith("Run files__write_file with these arguments?")
    assert json.dumps((WORK / ORIGINAL).read_text("utf-8"), ensure_ascii=False) in question
    assert "leave at the door" not in str(model.entries)


def test_without_a_dialog_a_copy_waits_and_its_result_is_fetched(options):
    async def conversation(client):
        model = await start_copying(client)
        assert "get_task" in model.entries[-1]
        assert not (WORK / COPY).exists()
        await model.approve_and_fetch(*options)
        return model

    assert_copied_cheaply(talk(on_stdio(*options), conversation))
