import json
import logging
import socket
import sys

from typer.testing import CliRunner

from agent_reach.cli.doctor import doctor
from tests.helpers import cli_of, write
from tests.mcp_servers import Scripted, config


def test_each_problem_comes_with_what_to_do(closing, caplog):
    caplog.set_level(logging.INFO, "agent_reach.sources")
    not_listening = closing(socket.socket())
    not_listening.bind(("127.0.0.1", 0))
    file = config(
        good=Scripted("good").entry | {"timeout": 5},
        keyless=Scripted("keyless", dies="SHOP_API_KEY is not set").entry,
        absent={"command": "./absent/npx"},
        refused={"url": f"http://127.0.0.1:{not_listening.getsockname()[1]}/mcp"},
        unset={"command": "${NOT_SET}"},
    )
    result = CliRunner().invoke(cli_of(doctor), ["-t", file, "-t", str(write("cut.json", "{")), "--json"])
    found = {each["name"]: each for each in json.loads(result.stdout)}
    assert result.exit_code == 1
    assert (found["good"]["state"], found["good"]["tools"], found["good"]["advice"]) == ("up", 1, "")
    assert "'timeout' is ignored" in found["good"]["warnings"][0]
    assert "SHOP_API_KEY is not set" in found["keyless"]["problem"]
    assert "in env" in found["keyless"]["advice"]
    assert "Install Node.js" in found["absent"]["advice"]
    assert "host and port" in found["refused"]["advice"]
    assert "Set the environment variable NOT_SET" in found["unset"]["problem"]
    assert "line 1" in found["cut.json"]["problem"]


def test_healthy_servers_exit_with_zero(caplog):
    caplog.set_level(logging.INFO, "agent_reach.sources")
    result = CliRunner().invoke(cli_of(doctor), ["-t", config(s=Scripted())])
    assert (result.exit_code, result.stdout) == (0, "s: up, with 1 tool.\n")


def test_code_mode_without_its_extra_is_reported_beside_the_servers(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "agent_reach.sources")
    monkeypatch.setenv("REACH_CODE_MODE", "true")
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    result = CliRunner().invoke(cli_of(doctor), ["-t", config(s=Scripted())])
    assert result.exit_code == 1
    assert "code_mode: invalid." in result.stdout
    assert "pip install '.[code]'" in result.stdout
    assert "s: up" in result.stdout
