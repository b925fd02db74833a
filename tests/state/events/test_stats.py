"""The figures, against those worked out here from what was done."""

import json
import math
import random
import time
from dataclasses import asdict
from datetime import UTC, datetime, timedelta

import pytest

from agent_reach import ConfigError, ReachToolError, Tool, telemetry
from agent_reach.catalog.definitions import full_definition
from agent_reach.routing.documents import texts_of
from agent_reach.routing.keywords import lacking_words, matched_words
from agent_reach.state.events import store
from agent_reach.text import compact_json, count_tokens
from tests.helpers import echo, names, run_reach
from tests.model_server import calls

FRUIT = ["apples", "pears", "plums", "figs", "limes", "dates"]


class Clock:
    """Stands still but for what the tools spend, so that each call's duration is known."""

    now = 0.0
    time = staticmethod(time.time)

    def perf_counter(self):
        return self.now


def share(flags):
    return sum(flags) / len(flags) if flags else None


def expected(ran, uses, trims, saved, refusals):
    durations = sorted(call["ms"] for call in ran)
    return {
        "calls": len(ran),
        "mean_ms": sum(durations) / len(ran),
        "p95_ms": durations[math.ceil(len(ran) * 95 / 100) - 1],
        "failure_rate": share([call["failures"] == 2 for call in ran]),
        "retry_rate": share([call["failures"] > 0 for call in ran]),
        "refusals": refusals,
        "routes": len(trims),
        "trim_rate": share(trims),
        "uses": len(uses),
        "hit_rate": share(uses),
        "tokens_saved": sum(saved),
    }


@pytest.mark.parametrize("is_kept", [False, True])
def test_the_figures_of_a_known_run(make, monkeypatch, state, is_kept):
    monkeypatch.setattr(store, "EVENTS_IN_A_BLOCK", 100)
    monkeypatch.setattr(telemetry, "time", clock := Clock())
    chance, attempts = random.Random(1), []

    async def work(ms, failures):
        clock.now += ms / 1000
        attempts.append(None)
        if len(attempts) <= failures:
            raise ReachToolError("Busy.", retry=True)

    schema = {"properties": {"ms": {"type": "integer"}, "failures": {"type": "integer"}}}
    tools = [Tool(f"get_{kind}", f"Counts {kind}. " + "More. " * 12 * n, schema, work) for n, kind in enumerate(FRUIT)]
    settings = {"encoder": "keywords", "learning": "off", "router_top_k": 2, "breaker_failures": 1000}
    reach = make(*tools, state=state if is_kept else None, context_budget_tokens=260, **settings)
    roomy = make(*tools, context_budget_tokens=10**5, state=None, **settings)
    everything = sum(count_tokens(compact_json(full_definition(tool))) + 1 for tool in tools)
    log = []
    for number in range(300):
        asked, conversation = chance.sample(FRUIT, chance.randint(1, 3)), f"c{number}"
        route = reach.route(request := " ".join(asked), conversation=conversation)
        shown, wanted = names(route.tools), names(roomy.route(request).tools)
        tool = f"get_{chance.choice(asked if chance.random() < 0.7 else FRUIT)}"
        ms, failures = chance.randint(1, 900), chance.choice([0, 0, 0, 1, 2])
        is_refused = chance.random() < 0.2 and reach.call(tool, {"ms": "x"}, conversation=conversation)
        attempts.clear()
        reach.call(tool, {"ms": ms, "failures": failures}, conversation=conversation)
        trimmed = {name: name not in shown or name in route.shrunk for name in wanted}
        done = {"tool": tool, "ms": ms * len(attempts), "failures": failures, "refused": bool(is_refused)}
        log.append(
            done | {"hit": tool in shown, "trimmed": trimmed, "first": shown[0], "saved": everything - route.tokens}
        )
        if number % 17 == 0:
            reach.engine.state.events.flush()

    stats = reach.stats()
    trims = [any(turn["trimmed"].values()) for turn in log]
    hits, saved, refusals = ([turn[key] for turn in log] for key in ("hit", "saved", "refused"))
    assert asdict(stats.overall) == pytest.approx(expected(log, hits, trims, saved, sum(refusals)), abs=0.001)
    assert all(0 < getattr(stats.overall, rate) < 1 for rate in ("failure_rate", "retry_rate", "trim_rate", "hit_rate"))
    assert stats.tools.keys() == set(names(tools))
    for name, figures in stats.tools.items():
        own = [turn for turn in log if turn["tool"] == name]
        trims = [turn["trimmed"][name] for turn in log if name in turn["trimmed"]]
        saved = [turn["saved"] for turn in log if turn["first"] == name]
        by_hand = expected(own, [turn["hit"] for turn in own], trims, saved, sum(turn["refused"] for turn in own))
        assert asdict(figures) == pytest.approx(by_hand, abs=0.001)
    assert sum(miss.count for miss in stats.misses) == hits.count(False)


def test_a_window_counts_exactly_what_falls_in_it(make, monkeypatch):
    monkeypatch.setattr(store, "EVENTS_IN_A_BLOCK", 3)
    reach, now = make(echo({"n": {}}), repeat_window=0), time.time()
    for hours in (50, 30, 20, 10, 2, 0.5, 0):
        monkeypatch.setattr(time, "time", lambda hours=hours: now - hours * 3600)
        reach.call("echo")
        reach.engine.state.events.flush()
    then = datetime.fromtimestamp(now, UTC) - timedelta(hours=25)
    windows = [(), ("90m",), ("7 Days",), (60,), (timedelta(hours=11),), (then.isoformat(), "1h"), ("2d", then)]
    assert [reach.stats(*window).overall.calls for window in windows] == [5, 2, 7, 1, 4, 3, 1]


@pytest.mark.parametrize("window", [("soon",), ("5",), ("5ms",), ("1\u017f",), ("1h", "2h"), (float("nan"),), (None,)])
def test_a_window_that_is_none_is_refused(make, window):
    with pytest.raises(ConfigError):
        make().stats(*window)


@pytest.fixture
def orchard(make, state):
    tools = [Tool(f"get_{kind}", f"Counts {kind}.", handler=lambda: 1) for kind in FRUIT]
    return make(*tools, state=state, encoder="keywords", learning="off", router_top_k=1)


def miss(reach, request, tool):
    reach.route(request, conversation="c")
    for _ in range(2):
        reach.call(tool, conversation="c")


@pytest.mark.slow
def test_misses_are_listed_with_the_users_own_words(orchard, state):
    for request in ["Any apples or citrus in stock 42?", "apples, Citrus, please", "apples, Citrus,  please"]:
        miss(orchard, request, "get_limes")
    miss(orchard, "count apples please", "get_figs")
    stats = orchard.stats()
    assert [(m.tool, m.count, m.shown) for m in stats.misses[:1]] == [("get_limes", 2, ["get_apples"])]
    assert stats.suggestions["get_limes"][0] == "citrus"
    assert not {"42", "any", "count", "apples"} & {word for words in stats.suggestions.values() for word in words}

    printed = run_reach("stats", "--state", state).stdout
    assert all(part in printed for part in ("4 routes, 8 calls", "apples, Citrus, please", "citrus"))
    assert json.loads(run_reach("stats", "--state", state, "--json").stdout)["overall"] == asdict(stats.overall)


def test_chinese_is_parted_into_words_that_match_and_words_that_lack():
    tool = Tool("stock", "查询商品库存数量")
    assert matched_words("帮我看看K2的库存数量, in stock?", texts_of(tool).everything) == ["库存数量", "stock"]
    assert lacking_words("帮我看看仓库里有没有现货，商品呢", texts_of(tool).everything) == ["仓库里", "现货"]


def test_without_a_conversation_the_first_search_is_the_request(orchard):
    for searches, tool in [(["pears"], "get_pears"), (["apples", "limes"], "get_limes"), (["figs"], "get_plums")]:
        for query in searches:
            orchard.call("find_tools", {"query": query})
        orchard.call(tool)
    stats = orchard.stats()
    assert stats.overall.routes == 3
    assert stats.overall.calls == 3
    assert stats.overall.hit_rate == 0.5
    assert [(each.query, each.tool) for each in stats.misses] == [("apples", "get_limes")]


@pytest.mark.parametrize("exposure", ["sticky", "frozen"])
def test_an_agents_hits_go_by_what_its_model_was_shown(make_agent, server, exposure):
    tools = [Tool(f"get_{kind}", f"Counts {kind}.", handler=lambda: 1) for kind in FRUIT]
    agent = make_agent(*tools, encoder="keywords", exposure=exposure, router_top_k=2)
    for request, tool in [("apples", "get_figs"), ("pears", "get_pears"), ("plums", "get_apples")]:
        server.script = [calls(tool), "Done."]
        agent.chat(request)
    assert [agent.reach.stats().tools[f"get_{kind}"].hit_rate for kind in ("figs", "pears", "apples")] == [0, 1, 1]
