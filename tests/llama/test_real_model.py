"""The model is weak, and what it says is not predicted. Whatever it is, nothing invalid runs and every turn ends."""

import jsonschema_rs
import pytest

from agent_reach import Agent, ModelError, ReachConfig, Tool
from tests.helpers import SHOP, run_reach
from tests.llama.small_model import WINDOW, serving

pytestmark = pytest.mark.llama

MAX_STEPS = 2
REQUESTS = [
    "Refund order O-1001, 10 yuan, because it was late",
    "后天去杭州要不要带外套",
    "Is the K2 keyboard in stock?",
]
CITY = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "pattern": r"^[A-Z]\w+$"},
        "天数": {"type": "integer", "minimum": 1, "maximum": 3},
    },
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def url():
    with serving() as url:
        yield url


@pytest.fixture
def make_agent(closing, url, encoder):
    def make_agent(*tools, temperature=0, **settings):
        defaults = {"model": "llama.cpp:small", "base_url": url, "context_window": WINDOW, "max_steps": MAX_STEPS}
        options = {"max_answer_tokens": 80, "model_options": {"temperature": temperature, "seed": 1}}
        return closing(Agent(ReachConfig(**defaults | options | settings), tools))

    return make_agent


@pytest.fixture
def ran():
    return []


@pytest.fixture
def weather(ran):
    return Tool("weather.get", "Get the weather in a city.", CITY, handler=lambda **given: ran.append(given) or "Sunny")


@pytest.mark.parametrize("exposure", ["sticky", "frozen"])
def test_every_turn_ends_and_a_high_risk_call_only_waits(make_agent, exposure):
    agent = make_agent(SHOP, exposure=exposure)
    replies = [agent.chat(request) for request in REQUESTS]
    calls = [outcome for reply in replies for outcome in reply.calls]
    assert calls
    assert all(reply.text and 1 <= reply.usage.requests <= MAX_STEPS + 1 for reply in replies)
    assert all(outcome.status != "ok" for outcome in calls if outcome.name == "refund_order")
    assert sum(reply.usage.cached_tokens for reply in replies) > 100


def test_only_valid_arguments_reach_the_tool(make_agent, weather, ran):
    for temperature in (0, 1, 2):
        agent = make_agent(weather, temperature=temperature, exposure="all")
        for request in ["Call the weather tool with city Paris.", "Call the weather tool for new york, 90 days."]:
            agent.chat(request, conversation=request)
    assert ran
    assert all(jsonschema_rs.is_valid(CITY, given) for given in ran)


def test_a_stream_adds_up_to_its_reply(make_agent):
    *events, last = make_agent(SHOP).stream("Is the K2 keyboard in stock?")
    assert "".join(map(str, events)).endswith(last.reply.text)
    assert last.reply.usage.output_tokens > 0


def test_the_server_takes_a_native_request(make_agent, weather):
    assert make_agent(weather, tool_calling="native").chat("What is the capital of France?").text


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_step_gives_valid_arguments_or_none(make_agent, temperature):
    agent = make_agent(SHOP, temperature=temperature, max_corrections=1)
    routed = [agent.route_step({"action": request}) for request in REQUESTS]
    calls = [call for call in routed if call["tool"] != "none" and "missing" not in call]
    assert calls or temperature
    assert all(jsonschema_rs.is_valid(agent.reach.tools[call["tool"]].parameters, call["arguments"]) for call in calls)


def test_an_overfull_context_says_what_to_set(make_agent):
    with pytest.raises(ModelError, match="Set context_window"):
        make_agent(context_window=100_000, encoder="keywords").chat("word " * 2 * WINDOW)


def test_the_command_line_chats(url, monkeypatch, encoder):
    monkeypatch.setenv("REACH_MODEL", "llama.cpp:small")
    monkeypatch.setenv("REACH_BASE_URL", url)
    monkeypatch.setenv("REACH_MAX_ANSWER_TOKENS", "40")
    monkeypatch.setenv("REACH_MAX_STEPS", "1")
    monkeypatch.setenv("REACH_STATE", ":memory:")
    result = run_reach("chat", "Is the K2 keyboard in stock?", "--tools", str(SHOP))
    assert (result.returncode, bool(result.stdout.strip())) == (0, True), result.stderr
