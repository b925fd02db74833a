"""Measures routing on in-house catalogues, with and without hints, and what a process that routes holds in memory."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

sys.path.append(str(Path(__file__).parent.parent))

from data import Set
from quality import print_table

from tests.model_server import ModelServer

SHOP = Path(__file__).parent.parent / "examples/shop"
ROWS = {
    "Complete": "complete",
    "Named": "named",
    "Empty": "empty",
    "Recall@5": "recall_at_5",
    "Tools shown": "shown_length",
    "Tokens saved": "tokens_saved",
}
ONE_ROUTE = """
import sys
from agent_reach import Reach
Reach(tools=[sys.argv[1]]).route("Where is my parcel?")
print(next(line for line in open("/proc/self/status") if line.startswith("VmRSS")).split()[1])
"""


def output_of(*arguments: object) -> bytes:
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout


def evaluate(queries: Path, catalogue: Path, *options: object) -> dict[str, float]:
    command = ["-m", "agent_reach", "eval", queries, "--tools", catalogue, "--json", *options]
    report = json.loads(output_of(*command))
    return {title: report[key] for title, key in ROWS.items()}


def evaluate_with_hints(data: Set) -> dict[str, float]:
    """`reach enrich` writes the hints, asking an imitation of a model that replays those of the set."""
    lines = {json.loads(line)["name"]: line for line in data.hints.read_text("utf-8").splitlines()}

    def replay(request: dict) -> str:
        asked = request["messages"][-1]["content"].partition("Tools to describe:\n")[2].splitlines()
        return "\n".join(lines[json.loads(line)["name"]] for line in asked)

    with ModelServer() as server, tempfile.TemporaryDirectory() as folder:
        server.script, hints = [replay], ["--hints", Path(folder, "hints.yaml")]
        output_of("-m", "agent_reach", "enrich", "--tools", data.catalogue, "--base-url", server.url, *hints)
        figures = evaluate(data.folder / "queries.jsonl", data.catalogue, *hints)
    return {f"With hints: {title}": value for title, value in figures.items()}


@patch.dict(os.environ, REACH_STATE=":memory:")
def print_all(sets: list[Set]) -> None:
    """A set that comes as an OpenAPI document was labelled by people, in another way, so it stands apart."""
    for suffix in (".jsonl", ".json"):
        if columns := {
            data.name: evaluate(data.folder / "queries.jsonl", data.catalogue) | evaluate_with_hints(data)
            for data in sets
            if data.catalogue.suffix == suffix
        }:
            print_table(columns)
    saved = evaluate(SHOP / "queries.csv", SHOP / "tools.py")["Tokens saved"]
    print(f"\nThe example shop saves {saved:.1%} of tokens.")
    megabytes = int(output_of("-c", ONE_ROUTE, SHOP / "tools.py")) * 1024 / 1e6
    print(f"A process that has routed once holds {megabytes:.0f} MB.")
