import json
import signal
import subprocess
import sys

import pytest

from tests.helpers import ROOT
from tests.programs.coupons import CUSTOMERS, lines

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="It forks.")]


@pytest.mark.parametrize("shape", ["loop", "batch"])
@pytest.mark.parametrize("where", ["alone", "in a plan"])
def test_300_coupons_are_each_sent_once_through_20_kills(state, monkeypatch, where, shape):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    command = [sys.executable, "-m", "tests.programs.coupons", state, where, shape]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    *kills, last = map(json.loads, process.stdout.splitlines() or [process.stderr])
    print(process.stdout, process.stderr, "unknown calls that had happened:", lines("findings"))

    # Every kill hit the one program before its end, and they hit each stage of it.
    assert [kill["exit_code"] for kill in kills] == [-signal.SIGKILL] * 20
    assert all(kill["programs"] in (["started"], ["needs_approval"], ["cancelled"]) for kill in kills)
    assert all(kill["sent"] < CUSTOMERS for kill in kills)
    assert len({kill["sent"] for kill in kills}) >= 10
    assert any(kill["programs"] == ["needs_approval"] for kill in kills)
    assert set(lines("findings")) == {"True", "False"}
    if shape == "batch":
        assert any(0 < kill["undecided"] < CUSTOMERS for kill in kills)
        assert any(kill["approved"] == CUSTOMERS for kill in kills)

    assert (last["exit_code"], last["programs"]) == (0, ["ok"])
    assert last["lists"] == kills[2]["lists"]
    first = int(lines("lists")[-1])
    assert sorted(lines("coupons")) == [f"{each} spring {each % 7}" for each in range(first, first + CUSTOMERS)]
    assert lines("results" if where == "alone" else "reports") == [str(CUSTOMERS)]
