import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest

from agent_reach.cli.reloading import Reloader
from tests.gateways import serving
from tests.helpers import wait_until, write
from tests.mcp_servers import Scripted, config, is_running

TOOLS = 'tools = ["mcp.json"]\nencoder = "keywords"\n'


@pytest.fixture
def start(make):
    def start(settings="", **servers):
        write("reach.toml", TOOLS + settings)
        reach = make(config(**servers))
        return reach, Reloader(reach.engine, None).reload

    return start


def test_only_the_servers_whose_entries_changed_are_restarted(start):
    same, changed, removed, added = map(Scripted, ["same", "changed", "removed", "added"])
    reach, reload = start(same=same, changed=changed, removed=removed)
    config(same=same, changed=changed.entry | {"env": {"MODE": "new"}}, added=added)
    reload()
    assert '"env": "new"' in reach.call("changed__a").text
    assert [reach.call(f"{name}__a").status for name in ("same", "added", "removed")] == ["ok", "ok", "invalid"]
    assert len(same.events("started")) == 1
    assert not is_running(removed.events("pids")[0][0])


def test_a_call_under_way_is_finished_by_a_removed_server(start):
    server = Scripted()
    reach, reload = start(s=server)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(reach.call, "s__a", {"sleep": 0.5})
        wait_until(lambda: server.events("called"))
        config()
        reload()
        assert not reach.tools
        assert running.result().status == "ok"
    reach.engine.servers.stop_drained()
    assert not is_running(server.events("pids")[0][0])


def test_a_broken_edit_keeps_the_last_good_configuration_and_blocks_no_other(start, caplog):
    server = Scripted()
    reach, reload = start('[overrides.s]\nrisk = "high"', s=server)
    for settings in ("[overrides.s", '[overrides.s]\nrisk = "hi"', "[overides.s]"):
        write("reach.toml", TOOLS + settings)
        reload()
        assert reach.tools["s__a"].risk == "high"
    Path("reach.toml").unlink()
    reload()
    assert reach.tools["s__a"].risk == "high"

    write("reach.toml", TOOLS + 'max_jobs = 3\n[overrides.s]\nrisk = "medium"')
    for text in ("", '{"mcpServers": {"s": ', '{"mcpServers": {"s": {"comand": "x"}}}'):
        write("mcp.json", text)
        reload()
        assert reach.tools["s__a"].risk == "medium"
    assert len(server.events("started")) == 1
    assert "Its last good entry is kept" in caplog.text
    assert "Restart to apply the change of max_jobs" in caplog.text


def test_an_edit_that_leaves_an_override_without_a_tool_is_warned_of(start, capsys):
    server = Scripted()
    _, reload = start(s=server)
    write("reach.toml", TOOLS + '[overrides.s]\nscopes = ["hr"]\n[overrides.typo]\nscopes = ["hr"]')
    reload()
    wait_until(lambda: "'typo' fits no tool" in capsys.readouterr().err)
    config(renamed=server)
    reload()
    wait_until(lambda: "'s' fits no tool" in capsys.readouterr().err)


@pytest.mark.slow
def test_a_deleted_token_stops_working_within_five_seconds():
    write("tools.yaml", "name: get_time")
    holders = {name: f'[tokens.{name}]\ntoken = "{name * 16}"\n' for name in "ab"}
    write("reach.toml", holders["a"])
    with serving("--tools", "tools.yaml") as served, httpx2.Client(base_url=served.url, verify=False) as http:

        def statuses():
            tokens = ["a" * 16, "b" * 16, served.token]
            return [http.get("/openapi.json", headers={"Authorization": f"Bearer {x}"}).status_code for x in tokens]

        assert statuses() == [200, 401, 200]
        write("reach.toml", holders["b"])
        edited_at = time.monotonic()
        wait_until(lambda: statuses() == [401, 200, 200])
        assert time.monotonic() - edited_at < 5
