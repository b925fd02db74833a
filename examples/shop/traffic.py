"""Fills a state with a few hours of the shop's traffic, so that the console has something to show.

    python examples/shop/traffic.py
    reach serve --tools examples/shop/tools.py

Every request is really routed and every call really runs. The rest is staged: a script plays the users and the model,
the clock is set back to spread them over the hours, the parcel carrier is made unreliable, and the budget is tight.
"""

import argparse
import logging
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from agent_reach import Context, Reach, ReachConfig, ReachToolError

HERE = Path(__file__).parent


class Ask(NamedTuple):
    """A request, the call that serves it, and how common it is."""

    request: str
    tool: str
    arguments: dict
    weight: int = 4


ASKS = [
    Ask("客户A2041上个月买过什么？", "query_recent_orders", {"customer_id": "A2041"}, 8),
    Ask("What did A2042 order in the last two weeks?", "query_recent_orders", {"customer_id": "A2042", "days": 14}),
    Ask(
        "Show all orders of B1007 from the last three years",
        "query_recent_orders",
        {"customer_id": "B1007", "days": 1095},
        1,
    ),
    Ask("Is the K2 keyboard in stock?", "internal_stock_api", {"sku": "K2"}, 10),
    Ask("H8还有货吗，今天能发吗", "internal_stock_api", {"sku": "H8"}, 6),
    Ask("Is the K9 in stock?", "internal_stock_api", {"sku": "K9"}, 2),
    Ask("Do you sell headphones under 1000 yuan?", "search_products", {"words": "headphones", "max_price": 1000}, 6),
    Ask("我的快递O-1002到哪了", "track_parcel", {"order_id": "O-1002"}, 10),
    Ask("Where is my parcel? The order is O-1005.", "track_parcel", {"order_id": "O-1005"}, 6),
    Ask("How many loyalty points does B1007 have?", "get_customer_profile", {"customer_id": "B1007"}),
    Ask("K2这款键盘的评价怎么样", "list_reviews", {"sku": "K2"}),
    Ask("优惠券SPRING20还能用吗", "check_coupon", {"code": "SPRING20"}),
    Ask("Is the coupon SUMMER50 still valid?", "check_coupon", {"code": "SUMMER50"}, 1),
    Ask("后天去杭州要不要带外套", "get_weather", {"city": "杭州", "days_ahead": 2}),
    Ask("Flights from Beijing to Shanghai", "search_flights", {"origin": "Beijing", "destination": "Shanghai"}, 2),
    Ask("What is 399 yuan in dollars?", "convert_currency", {"amount": 399, "source": "CNY", "target": "USD"}),
    Ask("耳机坏了，我要投诉", "create_support_ticket", {"customer_id": "A2041", "problem": "耳机坏了"}, 2),
    Ask("Cancel order O-1002", "cancel_order", {"order_id": "O-1002"}, 1),
    Ask("O-1004的鼠标有划痕，退我5块钱", "refund_order", {"order_id": "O-1004", "amount": 5, "reason": "有划痕"}, 2),
    # The shop's own slang, which no description has.
    Ask("Do a Marco Polo on O-1002", "track_parcel", {"order_id": "O-1002"}, 2),
    Ask("Is B1007 one of our whales?", "get_customer_profile", {"customer_id": "B1007"}, 2),
    Ask("K2会不会踩雷", "list_reviews", {"sku": "K2"}, 2),
    Ask("WELCOME10这个羊毛还能薅吗", "check_coupon", {"code": "WELCOME10"}, 1),
    Ask(
        "The lid leaks and I want a human",
        "create_support_ticket",
        {"customer_id": "A2042", "problem": "Leaking lid"},
        1,
    ),
]
LEFT_WAITING = [
    Ask("键盘按键失灵，O-1001请全额退款", "refund_order", {"order_id": "O-1001", "amount": 399, "reason": "按键失灵"}),
    Ask(
        "Refund 50 yuan of O-1005, it came late", "refund_order", {"order_id": "O-1005", "amount": 50, "reason": "late"}
    ),
]


def unreliable(track: Callable[[str], list], chance: random.Random) -> Callable[[str], list]:
    def track_parcel(order_id: str) -> list:
        time.sleep(chance.uniform(0.005, 0.04))
        if chance.random() < 0.25:
            raise ReachToolError("The carrier does not answer.", retry=True)
        return track(order_id)

    return track_parcel


def serve(reach: Reach, ask: Ask, **caller) -> str | None:
    """As a model would: it searches for a tool that it was not shown. Gives the id of a call that has to wait."""
    if ask.tool not in [tool.name for tool in reach.route(ask.request, **caller).tools]:
        reach.call("find_tools", {"query": ask.tool.replace("_", " ")}, **caller)
    outcome = reach.call(ask.tool, ask.arguments, **caller)
    return outcome.id if outcome.status == "needs_approval" else None


def converse(reach: Reach, chance: random.Random) -> None:
    caller = {
        "context": Context(f"user-{chance.randrange(40):02}"),
        "conversation": f"chat-{chance.getrandbits(24):06x}",
    }
    asks = chance.choices(ASKS, [ask.weight for ask in ASKS], k=chance.randint(1, 3))
    for ask in {ask.request: ask for ask in asks}.values():
        waiting = serve(reach, ask, **caller)
        if waiting and chance.random() < 0.7:
            reach.approve(waiting, by="example")
        elif waiting:
            reach.deny(waiting, "Ask for a photo first.", by="example")


def fill(reach: Reach, conversations: int, hours: float) -> None:
    chance, now = random.Random(1), time.time
    reach.add_overrides("track_parcel", handler=unreliable(reach.tools["track_parcel"].handler.code, chance))
    ages = [hours * 3600 * chance.betavariate(1.15, 1.35) for _ in range(conversations)]
    for age in sorted(ages, reverse=True):
        with patch("time.time", lambda age=age: now() - age):
            converse(reach, chance)
    for number, ask in enumerate(LEFT_WAITING):
        serve(reach, ask, context=Context(f"user-{number:02}"), conversation=f"refund-{number}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--state", default=str(HERE / ".reach" / "state.db"), help="where `reach serve` will look")
    parser.add_argument("--conversations", type=int, default=400)
    parser.add_argument("--hours", type=float, default=6)
    given = parser.parse_args()
    logging.getLogger("agent_reach").setLevel(logging.CRITICAL)  # the failures are meant
    # With learning on, the router would mend most of the misses by itself before you saw them.
    config = ReachConfig(state=given.state, context_budget_tokens=900, retry_delay=0.01, learning="off")
    with Reach(config, [HERE / "tools.py"]) as reach:
        fill(reach, given.conversations, given.hours)
        totals = reach.stats(given.hours * 3600 + 600).overall
    print(f"{given.state} has {totals.routes} routes and {totals.calls} calls in its last {given.hours:g} hours.")
    print("They all ran just now: their times are spread artificially.")
