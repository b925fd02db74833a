import pytest

from agent_reach import Agent, ReachConfig
from agent_reach.server import create_app
from tests.console.conftest import SETTINGS
from tests.console.reading import TOOLS, miss
from tests.mounted import CALLERS, running

pytestmark = pytest.mark.browser

OLDER, NEWER = "Marco Polo in the warehouse", "blue parrot units"
MILLISECONDS = [50, 300, 500]


@pytest.fixture
def agent(closing):
    agent = closing(Agent(ReachConfig(**SETTINGS), TOOLS))
    for request in (OLDER, NEWER):
        miss(agent.reach, request, "get_parcel", conversation=request)
    return agent


@pytest.fixture
def page(browser, agent, closing):
    url = closing(running(create_app(agent, lambda request: CALLERS["admin"])))
    return closing(browser.new_context(base_url=url, locale="en")).new_page()


def button(page, name):
    return page.get_by_role("button", name=name)


def double_click_over(page, target, box, milliseconds):
    """Moves `target` to where the next page has a button, so that the second click lands on that button."""
    style = {"position": "fixed", "left": f"{box['x']}px", "top": f"{box['y']}px"}
    target.evaluate("(target, style) => Object.assign(target.style, style)", style)
    target.hover(position={"x": 10, "y": 10})
    for wait in (milliseconds, 250):
        page.mouse.down()
        page.mouse.up()
        page.wait_for_timeout(wait)


def taught(agent):
    return [example.query for example in agent.reach.learned()]


def test_a_double_click_on_teach_does_not_confirm(page, agent):
    page.goto("/console/misses")
    button(page, "Teach get_parcel").first.click()
    box = button(page, "for everyone").bounding_box()
    for milliseconds in MILLISECONDS:
        page.goto("/console/misses")
        double_click_over(page, button(page, "Teach get_parcel").first, box, milliseconds)
        page.wait_for_url("**/preview?*")
        assert taught(agent) == []


def test_a_double_click_on_the_confirmation_does_not_undo(page, agent):
    agent.reach.learn(NEWER, "get_parcel")
    page.goto(f"/console/misses/preview?query={OLDER}&tool=get_parcel")
    button(page, "for everyone").click()
    box = button(page, "Undo").first.bounding_box()
    for milliseconds in MILLISECONDS:
        agent.reach.forget(query=OLDER)
        page.goto(f"/console/misses/preview?query={OLDER}&tool=get_parcel")
        double_click_over(page, button(page, "for everyone"), box, milliseconds)
        page.wait_for_url("**/misses?*")
        assert taught(agent) == [NEWER, OLDER]


def test_a_double_click_on_undo_undoes_one_lesson(page, agent):
    for request in (OLDER, NEWER):
        agent.reach.learn(request, "get_parcel")
    page.goto("/console/misses")
    button(page, "Undo").last.click()
    page.wait_for_url("**/misses?*")
    box = button(page, "Undo").bounding_box()
    for milliseconds in MILLISECONDS:
        agent.reach.learn(OLDER, "get_parcel")
        page.goto("/console/misses")
        double_click_over(page, button(page, "Undo").last, box, milliseconds)
        page.wait_for_url("**/misses?*")
        assert taught(agent) == [NEWER]
