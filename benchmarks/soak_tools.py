"""Tools that work, fail and hang, for the soak."""

import asyncio
import random
import threading
import time

from agent_reach import register


@register
def get_stock(n: int) -> dict:
    """How many of a product are in stock."""
    time.sleep(0.01)
    return {"left": n}


@register
def list_orders(n: int) -> list:
    """All orders of a customer, at length."""
    return [f"order {number} of {n}" for number in range(1000)]


@register
async def get_weather(n: int) -> str:
    """The weather, from a service that often drops the connection."""
    if random.random() < 0.3:
        raise ConnectionError
    return "rain"


@register
def get_prices(n: int) -> None:
    """Prices, from code that is broken."""
    raise KeyError(n)


@register(timeout=0.5)
def get_report(n: int) -> None:
    """A report, which blocks its thread for ever."""
    threading.Event().wait()


@register(timeout=0.5)
async def search_news(n: int) -> None:
    """News, from a service that never answers."""
    await asyncio.Event().wait()


@register
def create_note(n: int) -> str:
    """Write a note."""
    return "noted"


@register
def pay_invoice(n: int) -> str:
    """Pay an invoice."""
    return "paid"


@register(asynchronous=True)
async def get_export(n: int) -> str:
    """Export everything, which takes a while."""
    await asyncio.sleep(1.1)
    return "exported"
