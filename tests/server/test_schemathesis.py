import subprocess
from pathlib import Path

import pytest

from tests.helpers import ROOT, SHOP

pytestmark = pytest.mark.real

SCHEMATHESIS = ROOT / "tests/real/.venv/bin/schemathesis"  # apart, since it holds jsonschema-rs to an older version
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth"


@pytest.mark.parametrize("known", [False, True], ids=["any id", "a real id"])
def test_generated_requests_find_no_server_error_and_no_undocumented_answer(serve, known):
    client = serve(SHOP, state="state.db")
    refund = {"order_id": "O-1001", "amount": 1, "reason": "x"}
    waiting = client.reach.call("refund_order", refund).id
    Path("schemathesis.toml").write_text(f'[parameters]\nid = "{waiting}"\n' * known)
    options = ["--checks", CHECKS, "--seed", "1", "--max-examples", "100", "--generation-database", "none"]
    token = ["--header", f"Authorization: {client('owner').headers['Authorization']}"]
    command = [SCHEMATHESIS, "run", f"{client.url}/openapi.json", "--phases", "coverage,fuzzing", *options, *token]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600)
    assert result.returncode == 0, result.stdout
