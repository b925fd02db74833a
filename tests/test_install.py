"""The package as a user gets it: in a new environment, outside the checkout."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, SHOP

pytestmark = pytest.mark.install


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_routes_and_calls_once_installed(tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        wanted = [*tmp_path.glob("*.whl"), "tokenizers<1"]  # the line that transformers and litellm still need
    else:
        wanted = [f"git+{ROOT.as_uri()}"]
    run(sys.executable, "-m", "venv", "env")
    run(tmp_path / "env/bin/python", "-m", "pip", "install", "--quiet", *wanted)
    shutil.copytree(SHOP.parent, "shop")
    reach, options = tmp_path / "env/bin/reach", ["--tools", "shop/tools.py", "--json"]

    routed = run(reach, "route", "仓库里有现货吗", *options)
    assert json.loads(routed.stdout)["tools"][0] == "internal_stock_api"
    assert "Cannot load the encoder" not in routed.stderr
    assert json.loads(run(reach, "call", "internal_stock_api", '{"sku": "K2"}', *options).stdout)["status"] == "ok"
    refund = '{"order_id": "O-1001", "amount": 1, "reason": "x"}'
    parked = subprocess.run([reach, "call", "refund_order", refund, *options], capture_output=True)
    assert json.loads(parked.stdout)["status"] == "needs_approval"  # which needs the packaged migrations
    assert list(tmp_path.glob("env/lib/*/site-packages/agent_reach/py.typed"))
