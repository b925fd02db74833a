"""Runs every benchmark, and prints the tables of docs/benchmarks.md.

python benchmarks/run.py [SETS] [--field SETS] [--only PART ...]
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean, median

import caching
import code_mode
import events
import field
import gateway
import openapi
import quality
import soak
import steps
import trace_search
import workers
from data import Set, read_sets, recall
from huggingface_hub import snapshot_download

from agent_reach import ReachConfig

PARTS = [
    "quality",
    "field",
    "peers",
    "speed",
    "caching",
    "steps",
    "gateway",
    "code_mode",
    "openapi",
    "events",
    "trace_search",
    "soak",
    "workers",
]
NEED_SETS = ["quality", "peers", "speed", "caching", "steps"]
HERE = Path(__file__).parent
NODE_MODULES = HERE.parent / "tests/real/node_modules"
PEERS = {
    "fastmcp": "fastmcp==4.2.10",
    "fastmcp_code_mode": "fastmcp[code-mode]==4.2.12",
    "pydantic_ai": "pydantic-ai-slim==2.82.0",
    "ratel": "ratel-ai==0.12.0",
}
TITLES = {
    "agent_reach": "Agent-Reach",
    "fastmcp": "FastMCP BM25",
    "pydantic_ai": "pydantic-ai",
    "ratel": "Ratel, default",
}
QUIET = {"FASTMCP_CHECK_FOR_UPDATES": "off", "OTEL_SDK_DISABLED": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Ratel takes up to a second to encode each tool, so its hybrid search is run on two sets only.
HYBRID_TIMED, HYBRID_IN_BACKGROUND = "toole", "bfcl_zh_en"
WITH_ARGUMENTS = "bfcl_live"


def python_of(contender: str) -> Path:
    if contender not in PEERS:
        return Path(sys.executable)
    environment = HERE / ".peers" / PEERS[contender]
    if not (environment / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", PEERS[contender]]
        subprocess.run([environment / "bin/python", *install], check=True, stdout=sys.stderr)
        (environment / "installed").touch()
    return environment / "bin/python"


def run(contender: str, *arguments: object) -> dict:
    print("running", contender, *arguments, file=sys.stderr)
    command = [python_of(contender), HERE / "peers" / f"with_{contender}.py", *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def hybrid(data: Set) -> dict:
    return run(
        "ratel",
        "hybrid",
        data.folder,
        snapshot_download(ReachConfig().encoder, allow_patterns=["*.json", "model.safetensors"]),
    )


def import_seconds(contender: str, statement: str) -> float:
    def once(code: str) -> float:
        started = time.perf_counter()
        subprocess.run([python_of(contender), "-c", code], check=True)
        return time.perf_counter() - started

    return median(once(statement) - once("pass") for _ in range(9))


def print_peers(sets: list[Set], hybrids: dict[str, dict]) -> None:
    def cell(data: Set, result: dict) -> float:
        return mean(recall(query, found) for query, found in zip(data.queries, result["found"], strict=True))

    print("\n| Recall@5 |", " | ".join(data.name for data in sets), "| mean |\n|" + "---|" * (len(sets) + 2))
    for contender, title in TITLES.items():
        values = [cell(data, run(contender, "search", data.folder)) for data in sets]
        print(f"| {title} |", " | ".join(f"{value:.3f}" for value in [*values, mean(values)]), "|")
    cells = [f"{cell(data, hybrids[data.name].result()):.3f}" if data.name in hybrids else "not run" for data in sets]
    print("| Ratel, hybrid with our encoder |", " | ".join(cells), "| |")


def print_speed(folder: Path, toole: Set, toole_hybrid: dict) -> None:
    def row(title: str, ours: float, theirs: float, against: str) -> None:
        print(f"| {title} | {ours:,.2f} | {theirs:,.2f} | {against} | {ours / theirs:.3g} |")

    print("\n| Median, in ms | Ours | Other | The other is | Ratio |\n|---|---|---|---|---|")
    row("`route` on toole", run("agent_reach", "search", toole.folder)["ms"], toole_hybrid["ms"], "Ratel, hybrid")
    row(
        "`route` on toole",
        run("agent_reach", "search", toole.folder)["ms"],
        run("ratel", "search", toole.folder)["ms"],
        "Ratel, default",
    )
    scale = run("agent_reach", "scale", folder, 1000, 10_000)
    row("`route`, 1,000 tools", scale["1000"], scale["encoder"], "the bare encoder pass")
    row("`route`, 10,000 tools", scale["10000"], scale["1000"], "`route`, 1,000 tools")
    for count in (15, 1000):
        ours, theirs = run("agent_reach", "calls", count), run("pydantic_ai", "calls", count)
        row(f"An async no-op, {count:,} tools", ours["call_ms"], theirs["call_ms"], "pydantic-ai, a step")
        dispatch = run("pydantic_ai", "dispatch", count)["call_ms"]
        row(f"An async no-op, {count:,} tools", ours["call_ms"], dispatch, "pydantic-ai, the dispatch alone")
    row("Registering 1,000 functions", ours["register_ms"], theirs["register_ms"], "pydantic-ai")
    for statement, theirs in [
        ("import {}", "import pydantic_ai"),
        ("from {} import Agent, register", "from pydantic_ai import Agent"),
    ]:
        ours = statement.format("agent_reach")
        row(
            f"`{ours}`",
            1000 * import_seconds("agent_reach", ours),
            1000 * import_seconds("pydantic_ai", theirs),
            f"`{theirs}`",
        )
    warm = run("agent_reach", "scale", folder, 10_000)
    print(f"\nAt 10,000 tools, a warm start encodes {warm['encoded']} texts and peaks at {warm['gb']:.2f} GB.")
    print(f"The run with both sizes, which encoded {scale['encoded']:,} texts, peaks at {scale['gb']:.2f} GB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path, nargs="?", help="the folder of public sets")
    parser.add_argument("--field", type=Path, help="the in-house sets; without them, that part is left out")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    if arguments.sets is None and (needing := [part for part in arguments.only if part in NEED_SETS]):
        parser.error(f"name the folder of public sets (make bench SETS=folder), or leave out {', '.join(needing)}")
    os.environ.update(QUIET)
    sets = {data.name: data for data in read_sets(arguments.sets)} if arguments.sets else {}
    with ThreadPoolExecutor(1) as background:
        hybrids = {}
        if {"peers", "speed"} & set(arguments.only):
            python_of("ratel")
            hybrids[HYBRID_TIMED] = background.submit(hybrid, sets[HYBRID_TIMED])
        if "speed" in arguments.only:  # first, while nothing else runs
            print_speed(arguments.sets, sets[HYBRID_TIMED], hybrids[HYBRID_TIMED].result())
        if "peers" in arguments.only:
            hybrids[HYBRID_IN_BACKGROUND] = background.submit(hybrid, sets[HYBRID_IN_BACKGROUND])
        if "quality" in arguments.only:
            quality.print_all(list(sets.values()))
        if "peers" in arguments.only:
            print_peers(list(sets.values()), hybrids)
    if "field" in arguments.only and arguments.field:
        field.print_all(read_sets(arguments.field))
    if "caching" in arguments.only:
        caching.print_all(list(sets.values()))
    if "steps" in arguments.only:
        steps.print_all(sets[WITH_ARGUMENTS])
    if "gateway" in arguments.only:
        gateway.print_all(python_of("fastmcp"))
    if "code_mode" in arguments.only:
        code_mode.print_all(python_of("fastmcp_code_mode"), NODE_MODULES)
    if "openapi" in arguments.only:
        openapi.print_all(NODE_MODULES)
    if "events" in arguments.only:
        events.print_all()
    if "trace_search" in arguments.only:
        trace_search.print_all()
    if "soak" in arguments.only:
        soak.print_all()
    if "workers" in arguments.only:
        workers.print_all()


if __name__ == "__main__":
    main()
