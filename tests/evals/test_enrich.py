"""`reach enrich`, against a model that replays the hints for each tool that it is asked about."""

import json
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from agent_reach import ConfigError, ModelError
from agent_reach.cli.app import app
from tests.helpers import run_reach, write

NAMES = [f"get_thing_{n:02}" for n in range(25)]


def hint(name, version=1):
    examples = [f"where is my {name[-2:]}: v{version}", "东西呢"]
    return {"name": name, "summary": f"Summary {version}.", "examples": examples, "needs": [], "risk": "low"}


def asked_in(prompt):
    return [json.loads(line)["name"] for line in prompt.partition("Tools to describe:\n")[2].splitlines()]


def replay(request, version=1):
    lines = [json.dumps(hint(name, version)) for name in asked_in(request["messages"][-1]["content"])]
    return "\n".join(["Here they are:", "```json", *lines, "```"])


def define(**descriptions):
    tools = [{"name": name, "description": descriptions.get(name, "Thing.")} for name in NAMES]
    write("tools.json", json.dumps(tools))


def enrich(*options, typed=None):
    return CliRunner().invoke(app, ["enrich", *options], input=typed)


def entries():
    return yaml.safe_load(Path("hints.yaml").read_text("utf-8"))["tools"]


def edit(old, new):
    write("hints.yaml", Path("hints.yaml").read_text("utf-8").replace(old, new, 1))


@pytest.fixture(autouse=True)
def _project(server, monkeypatch):
    monkeypatch.setattr("logging.Logger.manager.loggerDict", {})  # the command sets up logging for its process
    define()
    write(
        "reach.toml", f'tools = ["tools.json"]\nhints = "hints.yaml"\nencoder = "keywords"\nbase_url = "{server.url}"'
    )
    server.script = [replay]


@pytest.fixture
def asked(server):
    return lambda: [asked_in(request["messages"][-1]["content"]) for request in server.requests]


@pytest.mark.slow
def test_it_writes_hints_in_batches_and_routing_uses_them(asked):
    result = run_reach("enrich")
    assert result.returncode == 0, result.stderr
    assert "Writing hints: 20 of 25" in result.stderr
    assert asked() == [NAMES[:10], NAMES[10:20], NAMES[20:]]
    assert entries()["get_thing_07"]["examples"] == ["where is my 07: v1", "东西呢"]
    assert "东西呢" in Path("hints.yaml").read_text("utf-8")
    assert json.loads(run_reach("route", "v1", "--json").stdout)["confidence"] > 0.01


def test_it_goes_on_where_it_was_stopped(server, asked):
    server.script = [replay, (401, {"error": {"message": "no credit"}}), replay]
    stopped = enrich().exception
    assert isinstance(stopped, ModelError)
    assert "The hints for 10 tools are saved" in str(stopped)
    assert enrich().exit_code == 0
    assert asked()[2:] == [NAMES[10:20], NAMES[20:]]
    assert list(entries()) == NAMES


def test_it_redoes_only_what_has_changed_and_keeps_edits_and_comments(server, asked):
    enrich()
    edit("summary: Summary 1.", "summary: My own words.  # agreed with support")
    edited = Path("hints.yaml").read_bytes()
    enrich()
    assert Path("hints.yaml").read_bytes() == edited
    for version in (2, 3):
        define(get_thing_00=f"Version {version}.")
        server.script = [lambda request, version=version: replay(request, version)]
        assert "Your edits to these were kept, so check that they still hold: get_thing_00." in enrich().stdout
    assert asked()[3:] == [["get_thing_00"]] * 2
    assert entries()["get_thing_00"]["summary"] == "My own words."
    assert entries()["get_thing_00"]["examples"][0] == "where is my 00: v3"
    assert "# agreed with support" in Path("hints.yaml").read_text("utf-8")


def test_comments_in_and_under_a_list_are_kept():
    enrich()
    edit("- 东西呢\n", "- 东西呢  # heard on the phone\n    # checked by legal\n")
    edit("needs: []\n", "needs: []  # really none\n    # says legal\n")
    define(get_thing_00="Changed.")
    enrich()
    written = Path("hints.yaml").read_text("utf-8")
    assert all(
        f"# {each}" in written for each in ("heard on the phone", "checked by legal", "really none", "says legal")
    )


def test_it_completes_what_a_person_has_begun_and_keeps_tools_that_are_not_loaded():
    write("hints.yaml", "# Ours.\ntools:\n  get_thing_03: {Examples: [mine]}\n  away: {summary: Its server is down.}")
    enrich()
    assert entries()["get_thing_03"]["Examples"] == ["mine"]
    assert entries()["get_thing_03"]["summary"] == "Summary 1."
    assert entries()["away"] == {"summary": "Its server is down."}


def test_languages_are_remembered_and_a_change_redoes_all(server, asked):
    enrich("--language", "zh", "--language", "en")
    define(get_thing_00="Changed.")
    enrich()
    assert "examples in Chinese and English" in server.texts("user")[0]
    enrich("--language", "Thai")
    assert list(map(len, asked())) == [10, 10, 5, 1, 10, 10, 5]


def test_what_is_usable_of_a_poor_answer_is_kept_and_the_rest_is_asked_again(server, asked):
    inventive = hint(NAMES[0]) | {"needs": [NAMES[0], NAMES[1], "invented"], "risk": "tiny", "mood": "good"}
    server.script = [json.dumps([inventive, *map(hint, NAMES[1:10])])[:-30], replay]
    assert enrich().exit_code == 0
    assert asked()[3:] == [[NAMES[9]]]
    assert entries()[NAMES[0]]["needs"] == [NAMES[1]]
    assert entries()[NAMES[0]]["risk"] is None


def test_a_model_that_writes_nothing_usable_is_not_asked_for_ever(server):
    server.script = ["I would rather not."]
    result = enrich()
    assert result.exit_code == 1
    assert "nothing usable for 25 tools" in result.stderr
    assert len(server.requests) == 3


def test_the_prompt_can_be_pasted_into_a_chat_and_the_answer_read_back(server):
    prompt = enrich("--prompt").stdout
    assert asked_in(prompt) == NAMES
    write("answer.txt", prompt + json.dumps({"tools": list(map(hint, NAMES[:20]))}, indent=2))
    assert "5 tools to go" in enrich("--answer", "answer.txt").stdout
    rest = replay({"messages": [{"content": enrich("--prompt").stdout}]})
    assert "up-to-date hints for 25 tools" in enrich("--answer", "-", typed=rest).stdout
    assert server.requests == []


def test_a_file_that_cannot_be_read_is_left_alone(server):
    write("hints.yaml", "tools: [")
    assert isinstance(enrich().exception, ConfigError)
    assert Path("hints.yaml").read_text() == "tools: ["
    assert server.requests == []


@pytest.mark.slow
def test_lint_recommends_it_and_then_reports_on_the_hints():
    def findings():
        return {(each["tool"], each["rule"]) for each in json.loads(run_reach("lint", "--json").stdout)}

    write("hints.yaml", "")
    assert ("", "terse-catalogue") in findings()
    enrich()
    edit("risk: low", "risk: high")
    edit("needs: []", "needs: [get_thong]")
    edit("get_thing_24:", "gone:")
    define(get_thing_01="Changed.")
    other_rules = ("thin-description", "near-identical", "undeclared-risk")
    about_hints = {each for each in findings() if each[1] not in other_rules}
    assert about_hints == {
        ("get_thing_00", "suggested-risk"),
        ("get_thing_00", "unknown-prerequisite"),
        ("get_thing_01", "stale-hints"),
        ("", "unused-hints"),
    }
