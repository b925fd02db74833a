"""What the contenders share. Each runs in its own environment, so this needs the standard library alone."""

import asyncio
import json
import sys
import time
from pathlib import Path
from statistics import median


def rows(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").split("\n") if line.strip()]


def plain_functions(count):
    """Documented async no-ops, as a user would write them."""
    source = '''
async def get_thing_{n}(customer_id: str, days: int = 7, tags: list[str] | None = None) -> str:
    """Look up thing {n} for a customer.

    Args:
        customer_id: The customer's number.
        days: How far back to look.
        tags: Only these tags.
    """
    return customer_id
'''
    namespace = {"__name__": "__main__"}
    exec("".join(source.format(n=n) for n in range(count)), namespace)
    return [namespace[f"get_thing_{n}"] for n in range(count)]


async def search_all(folder, prepare):
    """`prepare(tools)` gives an async function from a request to the names of its five best tools."""
    search = await prepare(rows(Path(folder, "tools.jsonl")))
    await search("a first request, which may build the index")
    found, times = [], []
    for row in rows(Path(folder, "queries.jsonl")):
        if row["tools"]:
            started = time.perf_counter()
            found.append(await search(row["query"]))
            times.append(time.perf_counter() - started)
    return {"found": found, "ms": median(times) * 1000}


async def time_calls(count, register, caller):
    """`register(functions)` gives a holder, and `caller(holder)` an async function from a name and JSON to a result."""
    register(plain_functions(1))  # so that lazy imports are not counted as registering
    functions = plain_functions(int(count))
    started = time.perf_counter()
    holder = register(functions)
    registering = time.perf_counter() - started
    call, times = await caller(holder), []
    for number in range(3000):
        arguments = json.dumps({"customer_id": f"c{number}", "days": 3})
        started = time.perf_counter()
        result = await call("get_thing_7", arguments)
        times.append(time.perf_counter() - started)
        assert result == f"c{number}"
    return {"register_ms": registering * 1000, "call_ms": median(times) * 1000}


def main(**tasks):
    """Run the task that the command line names, and print its result as JSON."""
    result = tasks[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(asyncio.run(result) if asyncio.iscoroutine(result) else result))
