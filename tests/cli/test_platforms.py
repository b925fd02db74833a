"""The command line in a container whose user has no name and no home, and what Linux can show of Windows."""

import _thread
import asyncio
import json
import os
import signal
import stat
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

from agent_reach import ConfigError, ReachConfig
from agent_reach.background import BackgroundLoop
from agent_reach.cli.records import wait_for_jobs
from agent_reach.evals.hints_file import HintsFile
from agent_reach.guard.commands import reach_command
from agent_reach.loading import location_of
from agent_reach.routing.encoders import base
from agent_reach.routing.hints import read_hints
from agent_reach.sources.mcp.config import usable_servers
from agent_reach.state.location import Location
from tests import gateways
from tests.helpers import run_reach, write


def unknown_uid(uid):
    raise KeyError(uid)


@pytest.fixture
def _nameless(monkeypatch, tmp_path):
    """Also in subprocesses. Only root could start them under another uid."""
    monkeypatch.setattr(pytest.importorskip("pwd"), "getpwuid", unknown_uid)
    write("site/sitecustomize.py", "import pwd\npwd.getpwuid = {}.__getitem__")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("REACH_ENCODER", "keywords")
    for name in ("HOME", "USER", "LOGNAME", "LNAME", "USERNAME", "XDG_CACHE_HOME", "REACH_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    base._temporary_cache_folder.cache_clear()
    yield
    base._temporary_cache_folder.cache_clear()


@pytest.mark.slow
@pytest.mark.usefixtures("_nameless")
def test_a_user_with_no_name_and_no_home_serves_and_decides_under_their_number():
    async def conversation(client):
        return await client.call_tool("find_tools", {"query": "pay"}), await gateways.use(client, "pay")

    tools = ["--tools", str(write("t.py", "def pay():\n    return 1"))]
    with gateways.serving(*tools) as served:
        found, denied = gateways.talk(
            served.mcp(), conversation, elicitation_callback=gateways.answering("accept", None, {"approve": False})
        )
    shown = run_reach("approvals", "show", denied.meta["agent-reach/outcome"]["id"], *tools, "--json")
    assert '"name":"pay"' in found.content[0].text
    assert json.loads(shown.stdout)["decided_by"] == f"uid {os.getuid()}"


@pytest.mark.usefixtures("_nameless")
def test_without_a_home_the_cache_is_a_private_temporary_folder(tmp_path):
    folder = base.cache_folder(ReachConfig())
    assert folder == tmp_path / f"agent-reach-{os.getuid()}"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.usefixtures("_nameless")
def test_a_temporary_cache_that_belongs_to_another_user_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (taken := tmp_path / "agent-reach-54321").mkdir()
    assert base.cache_folder(ReachConfig()) != taken


@pytest.mark.usefixtures("_nameless")
@pytest.mark.parametrize("setting", ["state", "cache_dir", "hints"])
def test_a_path_in_a_home_that_does_not_exist_is_explained(setting):
    with pytest.raises(ConfigError, match="no home folder for the ~ in ~/x"):
        ReachConfig(**{setting: "~/x"})


@pytest.mark.usefixtures("_nameless")
@pytest.mark.parametrize("read", [location_of, Location.of, read_hints, HintsFile])
def test_so_is_such_a_path_that_is_given_as_an_argument(read):
    with pytest.raises(ConfigError, match="no home folder for the ~ in ~/x"):
        read("~/x")


@pytest.mark.usefixtures("_nameless")
def test_without_a_home_only_the_mcp_servers_that_refer_to_it_are_left_out(caplog):
    servers = {"a": {"command": "a"}, "b": {"command": "${userHome}/b"}, "c": {"command": "c", "cwd": "~/c"}}
    usable = usable_servers({"mcpServers": servers}, Path("mcp.json").absolute())
    assert [server.name for server in usable.servers] == ["a"]
    assert "${userHome} has no value" in caplog.text
    assert "~/c, is not a folder" in caplog.text


def test_a_command_for_windows_has_double_quotes_and_no_variable(monkeypatch):
    config = write("R&D/reach.toml", "").absolute()
    monkeypatch.setenv("REACH_CONFIG", str(config))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        command = reach_command("approvals", "approve", "c_1", "--tools", r"C:\Users\O'Neil\my tools.py")
    assert command == rf'''reach approvals approve c_1 --tools "C:\Users\O'Neil\my tools.py" --config "{config}"'''


@pytest.mark.parametrize("needs_selector", [True, False])
def test_without_forks_a_loop_is_the_platforms_default_unless_it_needs_a_selector(monkeypatch, needs_selector):
    class DefaultLoop(asyncio.SelectorEventLoop):
        """Stands for the proactor loop, which only Windows has."""

    async def is_default():
        return isinstance(asyncio.get_running_loop(), DefaultLoop)

    monkeypatch.delattr(os, "fork", raising=False)
    monkeypatch.setattr(asyncio, "new_event_loop", DefaultLoop)
    with closing(BackgroundLoop(needs_selector=needs_selector)) as loop:
        assert loop.run(is_default()) is not needs_selector


@pytest.mark.sqlite
def test_ctrl_c_ends_the_wait_for_jobs_though_it_wakes_no_lock(make, request):
    """`interrupt_main` only sets a flag, as Ctrl-C does on Windows."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    release = threading.Event()
    reach = make(encoder="keywords")
    reach.add(lambda: release.wait(30), name="get_slowly", asynchronous=True)
    reach.call("get_slowly")
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        wait_for_jobs(reach.engine)
    assert reach.engine.jobs.unfinished == 1
    release.set()
