"""Loads GitHub's OpenAPI description and routes over it, each time in a fresh process. GitHub is never called.

python benchmarks/openapi.py NODE_MODULES
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from agent_reach import Reach, ReachConfig

DESCRIPTION = "@octokit/openapi/generated/api.github.com.json"
# Only timed. No two are alike, so that none is answered from a cache.
REQUESTS = [
    f"{verb} the {thing} of octocat/hello-world"
    for verb in ("Show", "Create", "Change", "Remove", "Count")
    for thing in ("issues", "releases", "webhooks", "branches", "labels", "secrets", "deploy keys", "milestones")
]
ROWS = {
    "tools": "Tools | {:,}",
    "load": "Load | {:.2f} s",
    "load_mb": "Peak memory after loading | {:.0f} MB",
    "first": "First route | {:.1f} s",
    "warm": "Later routes, median | {:.0f} ms",
    "peak_mb": "Peak memory after routing | {:.0f} MB",
}


def print_all(node_modules: Path) -> None:
    """The second process finds the tools' vectors in the cache that the first has filled."""
    with tempfile.TemporaryDirectory() as cache:
        _in_fresh_process("prepare", cache)
        runs = [_in_fresh_process("measure", cache, str(node_modules / DESCRIPTION)) for _ in range(2)]
    print("\n| GitHub's description | first start | later start |\n|---|---|---|")
    for key, row in ROWS.items():
        title, form = row.split(" | ")
        print(f"| {title} |", " | ".join(form.format(run[key]) for run in runs), "|")


def prepare(cache: str) -> dict[str, float]:
    """Fetches and converts the encoder, which happens once on a machine and is no cost of this document."""
    with Reach(ReachConfig(cache_dir=Path(cache)), []) as reach:
        reach.add(median)
        reach.search("middle value")
    return {}


def measure(cache: str, description: str) -> dict[str, float]:
    with Reach(ReachConfig(cache_dir=Path(cache)), []) as reach:
        figures = {"load": _seconds(partial(reach.load, description)), "load_mb": _peak_mb(), "tools": len(reach.tools)}
        first, *later = (_seconds(partial(reach.route, request)) for request in REQUESTS)
        return figures | {"first": first, "warm": median(later) * 1000, "peak_mb": _peak_mb()}


def _in_fresh_process(function: str, *arguments: str) -> dict[str, float]:
    code = f"import json, sys, openapi; print(json.dumps(openapi.{function}(*sys.argv[1:])))"
    command = [sys.executable, "-c", code, *(str(Path(argument).resolve()) for argument in arguments)]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parent))


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _peak_mb() -> float:
    """On Linux, `ru_maxrss` starts from that of the parent process."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


if __name__ == "__main__":
    print_all(Path(sys.argv[1]))
