"""A double click in Chromium decides exactly one thing, whichever button it is on and however slow it is."""

from itertools import count, cycle

import pytest
from playwright.sync_api import expect

from agent_reach import Agent, Context, ReachConfig, Tool
from agent_reach.server import create_app
from tests.mounted import running
from tests.programs.shop import BATCH, LOOP, Shop, run

pytestmark = pytest.mark.browser

TOKEN = "the-owners-own-token"
MILLISECONDS = [50, 120, 200, 300, 400, 500]


def time_out():
    raise TimeoutError


@pytest.fixture
def reach(closing):
    agent = closing(
        Agent(ReachConfig(encoder="keywords", state="state.db", token=TOKEN, code_mode=True, breaker_failures=99), [])
    )
    reach = Shop().tools(agent.reach)
    reach.add(time_out, name="transfer", risk="medium")
    reach.url = closing(running(create_app(agent)))
    return reach


@pytest.fixture
def page(browser, reach, closing):
    page = closing(browser.new_context(base_url=reach.url, locale="en")).new_page()
    page.goto(f"/console/login?token={TOKEN}")
    return page


def double_click(page, target, milliseconds):
    target.hover()  # which waits until it can be clicked, and leaves the mouse there
    for clicks, wait in ((1, milliseconds), (2, 300)):
        page.mouse.down(click_count=clicks)
        page.mouse.up(click_count=clicks)
        page.wait_for_timeout(wait)


def a_call(reach, number):
    reach.add(lambda: "paid", name=f"pay_{number}", risk="high")
    reach.call(f"pay_{number}")


def a_batch(reach, number):
    run(reach, BATCH.format(tool="refund"), context=Context(f"u{number}"))


def a_pause(reach, number):
    run(reach, LOOP.format(tool="refund"), context=Context(f"u{number}"))


def an_interrupted_program(reach, number):
    run(reach, LOOP.format(tool="refund"), context=Context(f"u{number}"))
    reach.engine.state.stores.programs.deny(reach.engine.ledger.pending()[-1], "eve", "No.")  # and it does not go on


def an_unknown_outcome(reach, number):
    reach.call("transfer", context=Context(f"u{number}"))


def a_change(reach, number):
    for description in ("Adds.", "Sends."):
        reach.engine.pins.check(f"s{number}", [Tool(f"s{number}__a", description)])


def an_allowance(reach, number):
    reach.engine.state.stores.auto_approved.add(Tool(f"pay_{number}"), "", "owner")


def undecided(reach):
    return {each.id for each in [*reach.pending(), *reach.changes()]} | set(reach.engine.approvals.allowed())


@pytest.mark.parametrize(
    ("add", "section", "label"),
    [
        (a_call, None, "Approve and run"),
        (a_call, None, "Deny"),
        (a_call, "Change the arguments", "Run with these arguments"),
        (a_call, "Stop asking", "Always allow"),
        (a_batch, None, "Approve and run all"),
        (a_batch, None, "Deny all"),
        (a_pause, None, "Approve and run"),
        (an_interrupted_program, None, "Let it go on"),
        (an_interrupted_program, None, "End it here"),
        (an_unknown_outcome, None, "It happened"),
        (an_unknown_outcome, None, "It did not happen"),
        (a_change, None, "Accept the change"),
        (an_allowance, None, "Revoke"),
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_a_double_click_decides_exactly_one(page, reach, add, section, label):
    numbers, widths = count(), cycle([1280, 390])
    for _ in range(2):
        add(reach, next(numbers))
    for milliseconds in MILLISECONDS:
        add(reach, next(numbers))
        before, refunds = undecided(reach), reach.stats().overall.calls
        page.set_viewport_size({"width": next(widths), "height": 900})
        page.goto("/console/approvals")  # as if typed, so that no delay protects the buttons
        if section:
            page.get_by_text(section).first.click()
        double_click(page, page.get_by_role("button", name=label).first, milliseconds)
        page.wait_for_url(lambda url: not url.endswith("/approvals"))
        expect(page.locator("meta[http-equiv=refresh]")).to_have_count(0, timeout=60_000)
        assert len(before - undecided(reach)) == 1, milliseconds
        assert add is not a_pause or reach.stats().overall.calls == refunds + 1


@pytest.mark.parametrize("milliseconds", [50, 300, 500])
def test_a_double_click_on_a_link_to_the_queue_decides_nothing(page, reach, milliseconds):
    a_call(reach, 1)
    page.goto("/console/approvals")
    box = page.get_by_role("button", name="Approve and run").bounding_box()
    page.goto("/console/decisions")
    link = page.get_by_role("link", name="Back to what is waiting")
    link.evaluate(
        "(link, box) => Object.assign(link.style, box)",
        {"position": "fixed", "left": f"{box['x']}px", "top": f"{box['y']}px"},
    )
    double_click(page, link, milliseconds)
    assert (page.url.endswith("/approvals"), len(reach.pending())) == (True, 1)


def test_on_a_phone_each_link_of_a_batch_is_beside_its_own_call(page, reach):
    run(reach, BATCH.format(tool="refund"))
    page.goto("/console/approvals")
    for width in range(320, 440, 20):
        page.set_viewport_size({"width": width, "height": 900})
        boxes = [(row.bounding_box(), row.locator("a").bounding_box()) for row in page.locator(".batch li").all()]
        assert [link["y"] + link["height"] <= row["y"] + row["height"] for row, link in boxes] == [True] * 3, width
