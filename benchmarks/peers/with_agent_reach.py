"""Agent-Reach on the same work, and on the work that only it is asked to do."""

import logging
import resource
import sys
import time
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import median

from harness import main, rows, search_all, time_calls

from agent_reach import Reach, Tool
from agent_reach.routing.encoders.base import load_encoder


async def prepare(definitions):
    reach = Reach(tools=[Tool(d["name"], d["description"], d["parameters"]) for d in definitions])

    async def route(query):
        return [match.name for match in reach.route(query).candidates[:5]]

    return route


async def caller(reach):
    async def call(name, arguments):
        return (await reach.acall(name, arguments)).value

    return call


def scale(folder, *counts):
    """The model's bare pass and `route` at each size take turns on each request, so they share the machine's moods."""
    sets = sorted(path.parent for path in Path(folder).glob("*/tools.jsonl"))
    real = list(chain.from_iterable(rows(path / "tools.jsonl") for path in sets))
    requests = list({row["query"]: None for path in sets for row in rows(path / "queries.jsonl")[:80]})
    encoded = _count_encoded()
    reaches = {count: Reach(tools=_tools(real, int(count))) for count in counts}
    for reach in reaches.values():
        reach.route("a first request, which builds the index")
    encoder = load_encoder(reach.config)
    work = {count: reach.route for count, reach in reaches.items()}
    work["encoder"] = lambda request: encoder._forward([encoder._ids(request, 256)])
    times = {name: [] for name in work}
    for request in requests:
        for name, run in work.items():
            started = time.perf_counter()
            run(request)
            times[name].append(time.perf_counter() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {name: median(own) * 1000 for name, own in times.items()} | {"gb": peak / 1e9, "encoded": sum(encoded)}


def _tools(real, count):
    """Spread evenly over the sets. Past their number they come again, under other names."""
    chosen = islice(cycle(real[:: max(1, len(real) // count)]), count)
    return [Tool(f"{d['name']}_{n}", d["description"], d["parameters"]) for n, d in enumerate(chosen)]


def _count_encoded():
    counts, log = [], logging.getLogger("agent_reach.routing")
    log.setLevel(logging.DEBUG)
    log.addFilter(lambda record: counts.append(len(getattr(record, "texts", ()))))
    return counts


main(
    search=lambda folder: search_all(folder, prepare),
    calls=lambda count: time_calls(count, lambda functions: Reach(tools=functions), caller),
    scale=scale,
)
