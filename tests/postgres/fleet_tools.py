"""Tools that note in a file when they begin, have their effect and end."""

import asyncio
import os
import time

from agent_reach import Context, register


def note(*words):
    with open("notes", "a") as notes:
        notes.write(" ".join(map(str, [*words, os.getpid(), time.time()])) + "\n")


async def work(name, n, seconds):
    note("begin", name, n)
    await asyncio.sleep(seconds / 2)
    note("effect", name, n)
    await asyncio.sleep(seconds / 2)
    return n


@register(asynchronous=True, risk="medium")
async def ship(n: int, seconds: float = 0) -> int:
    """A job that must not happen twice."""
    return await work("ship", n, seconds)


@register(asynchronous=True, risk="high")
async def refund(n: int, seconds: float = 0) -> int:
    """The same, after approval."""
    return await work("refund", n, seconds)


@register(risk="high", timeout=60)
async def pay(n: int, seconds: float = 0) -> int:
    """No job: the approving replica runs it."""
    return await work("pay", n, seconds)


@register(asynchronous=True, risk="medium", idempotent=True)
async def export(n: int, context: Context, seconds: float = 0) -> int:
    """A job that is safe to repeat."""
    note("key", context.idempotency_key, n)
    return await work("export", n, seconds)
