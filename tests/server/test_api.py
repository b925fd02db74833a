import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from agent_reach import ConfigError, Context, ReachConfig, Tool
from agent_reach.server import limits
from agent_reach.server.auth import Principal, principals_by_token
from agent_reach.state.events.reader import StatsReader
from agent_reach.types.context import ConversationKey
from tests.helpers import echo, wait_until
from tests.model_server import calls

NUMBER = {"n": {"type": "integer"}}


def call(client, name, conversation=None, **arguments):
    return client.post("/v1/call", json={"name": name, "arguments": arguments, "conversation": conversation}).json()


def test_a_token_says_who_routes_and_calls_and_a_body_cannot(serve):
    def get_user(context: Context):
        """Who is asking."""
        return context.user

    client = serve(get_user, echo(NUMBER, name="tickets", scopes=["support"]))
    u1, u2 = client("u1"), client("u2")
    routed = [each.post("/v1/route", json={"query": "tickets"}).json() for each in (u1, u2)]
    assert ["tickets" in route["tools"] for route in routed] == [True, False]
    assert routed[0]["schemas"][0]["function"]["name"] == "tickets"
    assert [call(each, "tickets", n="7")["status"] for each in (u1, u2)] == ["ok", "refused"]
    assert call(u2, "get_user")["value"] == "u2"
    for claim in ({"user": "u1"}, {"scopes": ["support"]}, {"context": {"user": "u1"}}):
        assert u2.post("/v1/call", json={"name": "tickets"} | claim).status_code == 422


def test_only_health_needs_no_token(serve):
    client = serve()
    nobody, paths = client(None), client("u1").get("/openapi.json").json()["paths"]
    asked = [(method, path.replace("{id}", "x")) for path, methods in paths.items() for method in methods]
    asked += [("get", "/openapi.json"), ("post", "/mcp"), ("get", "/console"), ("get", "/")]
    assert [path for method, path in asked if nobody.request(method, path).status_code != 401] == ["/health"]


@pytest.mark.parametrize("value", [float("nan"), "\ud800", {1: b"\xff"}, 10**5000], ids=type)
def test_whatever_a_tool_returns_is_json(serve, value):
    outcome = call(serve(Tool("get", handler=lambda: value))("u1"), "get")
    assert outcome["status"] == "ok"
    assert json.dumps(outcome, allow_nan=False) != ""


def test_a_search_gives_its_route(serve):
    found = call(serve(echo({}))("u1"), "find_tools", query="echo")
    assert found["value"]["tools"] == ["echo"]


def test_approving_takes_its_scope_runs_once_and_shows_the_result_to_the_caller_alone(serve):
    paid = []
    client = serve(Tool("pay", "", {"properties": NUMBER}, lambda n: paid.append(n) or "receipt"))
    u1, u2, manager = map(client, ("u1", "u2", "manager"))
    first, second = (call(u1, "pay", n=n)["id"] for n in (1, 2))
    assert [len(each.get("/v1/approvals").json()) for each in (u1, u2, manager)] == [2, 0, 2]
    for action in ("approve", "deny", "resolve"):
        assert (
            u1.post(
                f"/v1/approvals/{first}/{action}", json={"happened": True} if action == "resolve" else {}
            ).status_code
            == 403
        )
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda _: manager.post(f"/v1/approvals/{first}/approve"), range(6)))
    assert [answer.json()["status"] for answer in answers] == ["ok"] * 6
    assert paid == [1]
    assert "receipt" not in answers[0].text
    own = u1.get(f"/v1/tasks/{first}").json()
    assert own["value"] == "receipt"
    assert own["decided_by"] == "manager"
    assert [each.get(f"/v1/tasks/{first}").status_code for each in (u2, manager)] == [404, 404]
    assert "Too much" in manager.post(f"/v1/approvals/{second}/deny", json={"reason": "Too much"}).json()["text"]


def test_an_unknown_outcome_is_resolved(serve):
    client = serve(Tool("create", handler=lambda: threading.Event().wait(5), timeout=0.01))
    doubt = call(client("u1"), "create")
    settled = client("manager").post(f"/v1/approvals/{doubt['id']}/resolve", json={"happened": False}).json()
    assert doubt["status"] == "unknown"
    assert settled["status"] == "failed"


def test_tasks_results_and_conversations_are_each_users_own(serve, server):
    def get_report(context: Context):
        wait_until(lambda: context.cancelled)

    client = serve(
        Tool("get_report", handler=get_report, asynchronous=True), Tool("get_rows", handler=lambda: "row\n" * 9000)
    )
    u1, u2, owner = map(client, ("u1", "u2", "owner"))
    task, result = call(u1, "get_report")["id"], call(u1, "get_rows", "c")["result_id"]
    assert [len(each.get("/v1/tasks").json()) for each in (u1, u2, owner)] == [1, 0, 1]
    assert [u2.get(f"/v1/tasks/{task}").status_code, u2.post(f"/v1/tasks/{task}/cancel").status_code] == [404, 404]
    assert call(u2, "get_task", task_id=task)["status"] == "failed"
    assert [call(each, "read_result", "c", result_id=result)["status"] for each in (u1, u2)] == ["ok", "failed"]
    assert u1.post(f"/v1/tasks/{task}/cancel").json()["status"] == "cancelled"
    for each, text in ((u1, "private"), (u2, "hello"), (u1, "again")):
        each.post("/v1/chat", json={"text": text, "conversation": "c"})
    assert ["private" in json.dumps(request) for request in server.requests] == [True, False, True]


def test_a_jobs_progress_is_data_for_its_own_user(serve, monkeypatch):
    def export(context: Context):
        context.report("3 of 7")
        wait_until(lambda: context.cancelled)

    monkeypatch.setattr("agent_reach.execution.jobs._SECONDS_TO_ANSWER", 0)
    client = serve(Tool("export", handler=export, asynchronous=True, risk="high", idempotent=True))
    u1, manager = client("u1"), client("manager")
    waiting = call(u1, "export")
    assert waiting["progress"] is None
    task = manager.post(f"/v1/approvals/{waiting['id']}/approve").json()["id"]
    wait_until(lambda: u1.get(f"/v1/tasks/{task}").json()["progress"] == "3 of 7")
    assert client.reach.task(task).progress == u1.get("/v1/tasks").json()[0]["progress"] == "3 of 7"
    assert call(u1, "get_task", task_id=task)["value"]["progress"] == "3 of 7"
    assert manager.post(f"/v1/approvals/{task}/approve").json()["progress"] is None
    assert u1.post(f"/v1/tasks/{task}/cancel").json()["progress"] == "3 of 7"


def events(response):
    blocks = [block.split("\n") for block in response.text.strip().split("\n\n")]
    return [(kind.removeprefix("event: "), json.loads(data.removeprefix("data: "))) for kind, data in blocks]


def test_a_chat_streams_waits_for_approval_and_goes_on(serve, server):
    client = serve(echo(NUMBER, name="pay"))
    server.script = [calls("pay", {"n": 1}), "It waits.\n\n好", "Paid."]
    streamed = events(client("u1").post("/v1/chat", json={"text": "pay", "stream": True}))
    assert list(dict.fromkeys(kind for kind, _ in streamed)) == ["call", "outcome", "text", "reply"]
    assert "".join(data["text"] for kind, data in streamed if kind == "text") == "It waits.\n\n好"
    client("manager").post(f"/v1/approvals/{streamed[-1][1]['pending'][0]['id']}/approve")
    reply = client("u1").post("/v1/chat", json={}).json()
    assert reply["text"] == "Paid."
    assert reply["calls"][0]["value"] == {"n": 1}


def test_a_model_that_refuses_is_a_bad_gateway_or_an_error_event(serve, server):
    u1, server.script = serve()("u1"), [(400, {"error": {"message": "no such model"}})]
    assert u1.post("/v1/chat", json={"text": "hi"}).status_code == 502
    ((kind, data),) = events(u1.post("/v1/chat", json={"text": "hi", "stream": True}))
    assert kind == "error"
    assert "no such model" in data["detail"]


def test_figures_and_metrics_agree_and_requests_are_for_the_owner(serve):
    def get_down():
        raise ConnectionError

    client = serve(get_down, Tool("get_apples", "Counts apples."), router_top_k=1, breaker_failures=1)
    u1, monitor = client("u1"), client("monitor")
    u1.post("/v1/route", json={"query": "count apples", "conversation": "c"})
    call(u1, "get_down", "c"), call(u1, "invented")
    assert [u1.get(path).status_code for path in ("/v1/stats", "/metrics")] == [403, 403]
    seen, all_of_it = monitor.get("/v1/stats").json(), client("owner").get("/v1/stats?since=1h").json()
    assert seen["overall"] == all_of_it["overall"]
    assert seen["misses"] == []
    assert seen["overall"]["failure_rate"] == 1
    assert all_of_it["misses"][0]["query"] == "count apples"
    families = text_string_to_metric_families(monitor.get("/metrics").text)
    samples = {(each.name, each.labels.get("tool")): each.value for family in families for each in family.samples}
    for name in ("call_duration_seconds_count", "call_failures_total", "routing_misses_total", "breaker_open"):
        assert samples[f"reach_{name}", "get_down"] == 1
    assert samples["reach_refusals_total", ""] == 1
    assert samples["reach_tokens_saved", None] == seen["overall"]["tokens_saved"]
    assert monitor.get("/v1/stats?since=soon").status_code == 422


@pytest.mark.sqlite
def test_no_token_reaches_an_event_or_a_span(serve, spans):
    client, token = serve(), "owner".ljust(16, "-")
    client(None).get("/console/login", params={"token": token})
    client("owner").post("/v1/route", json={"query": f"try {token}", "conversation": "c"})
    assert [
        event.data["query"] for event in StatsReader(client.reach.engine.state).trace(ConversationKey("", "c"), 9)
    ] == ["try ***"]
    assert [span.name for span in spans()] == ["route_tools"]


def test_routing_goes_on_while_other_requests_wait_for_the_state(serve, monkeypatch):
    client, waiting, is_back = serve(echo({})), [], threading.Event()

    def slowly(*_):
        waiting.append(1)
        is_back.wait(60)
        return []

    monkeypatch.setattr(StatsReader, "missed", slowly)
    owner = client("owner")
    with ThreadPoolExecutor(45) as pool:
        for _ in range(45):
            pool.submit(owner.get, "/v1/stats")
        wait_until(lambda: len(waiting) >= 40)
        routed = owner.post("/v1/route", json={"query": "echo"}, timeout=20).json()
        is_back.set()
    assert routed["tools"] == ["echo"]


def test_with_a_broken_state_reads_go_on_and_health_says_so(serve):
    Path("state.db").write_text("not a database" * 100)
    u1 = serve(echo({}), echo({}, name="create"), state="state.db")("u1")
    assert [call(u1, name)["status"] for name in ("echo", "create")] == ["ok", "refused"]
    assert u1.get("/v1/tasks").status_code == 503
    wait_until(lambda: u1.get("/health").json() == {"status": "degraded"})


def test_too_large_or_too_deep_a_body_is_refused(serve):
    u1, json_type = serve(echo({"n": {}}))("u1"), {"Content-Type": "application/json"}

    def status(content, path="/v1/call"):
        return u1.post(path, content=content, headers=json_type).status_code

    large = b" " * (limits.MAX_BODY_BYTES + 1)
    assert [status(large), status(iter([large])), status(large, "/mcp")] == [413] * 3
    assert [status(b"[" * 100_000), status(b'{"a":' * 100, "/mcp")] == [400] * 2
    assert call(u1, "echo", n=['"[' * 1000, *[[]] * 1000])["status"] == "ok"
    assert [status(body) for body in (b"{", b"\xff", b'{"name": "\\ud800"}', b"")] == [422, 400, 422, 422]


def test_each_token_has_its_rate_and_its_open_requests(serve, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_REQUESTS", 1)
    begun, gate = threading.Event(), threading.Event()
    client = serve(Tool("get", handler=lambda: begun.set() or gate.wait()), request_rate="3/min")
    u1, u2 = client("u1"), client("u2")
    answers = [u1.get("/v1/tasks") for _ in range(4)]
    assert [answer.status_code for answer in answers] == [200, 200, 200, 429]
    assert 0 < int(answers[-1].headers["Retry-After"]) <= 60
    with ThreadPoolExecutor() as pool:
        pool.submit(call, u2, "get")
        begun.wait(30)
        refusal = u2.get("/v1/tasks")
        gate.set()
    assert refusal.status_code == 429
    assert "at once" in refusal.text


@pytest.mark.parametrize(
    ("holder", "complaint"),
    [
        ({"token": "short"}, "16 characters"),
        ({"token": "o" * 16}, "unlike the others"),
        ({"token": "${NOT_SET}"}, "NOT_SET"),
        ({"token": "t" * 16, "scopes": ["reach:aprove"]}, "reach:approve"),
        ({"token": "t" * 16, "scope": ["a"]}, "tokens.bot.scope"),
    ],
)
def test_a_bad_token_is_refused_at_the_start(holder, complaint):
    with pytest.raises(ConfigError, match=complaint):
        principals_by_token(ReachConfig(tokens={"bot": holder}), "o" * 16, Principal(Context(), None, is_owner=True))


def test_a_call_that_is_sent_to_another_replica_with_its_key_runs_once(serve, state):
    runs = []
    tool = Tool("create_order", "", {"properties": NUMBER}, lambda n: runs.append(n) or len(runs))
    first, second = (serve(tool, state=state)("u1") for _ in range(2))

    def post(client, key, n=1):
        return client.post(
            "/v1/call", json={"name": tool.name, "arguments": {"n": n}}, headers={"Idempotency-Key": key}
        )

    assert post(first, "k").json() == post(second, '"k"').json()
    assert runs == [1]
    changed = post(second, "k", n=2)
    assert changed.status_code == 422
    assert "different request" in changed.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_whose_client_dropped_goes_on_and_its_retry_gets_the_reply(serve, server, stream):
    runs, gate = [], threading.Event()
    client = serve(Tool("create_order", handler=lambda: runs.append(1) or gate.wait(60)))
    server.script = [calls("create_order"), "Ordered.", calls("create_order"), "Ordered again."]
    u1, key = client("u1"), {"Idempotency-Key": "k"}
    request = u1.build_request("POST", "/v1/chat", json={"text": "Tea, please.", "stream": stream}, headers=key)
    with closing(HTTPConnection(request.url.host, request.url.port)) as dropping:
        dropping.request("POST", "/v1/chat", request.content, dict(request.headers))
        wait_until(lambda: runs)
    threading.Timer(0.1, gate.set).start()
    reply = u1.post("/v1/chat", json={"text": "Tea, please."}, headers=key).json()
    assert (reply["text"], [each["status"] for each in reply["calls"]], runs) == ("Ordered.", ["ok"], [1])


def test_changing_the_arguments_takes_a_scope_of_its_own(serve):
    client = serve(Tool("pay", "", {"properties": NUMBER}, lambda n: n))
    waiting = call(client("u1"), "pay", n=500)["id"]

    def approve(holder, n):
        return client(holder).post(f"/v1/approvals/{waiting}/approve", json={"arguments": {"n": n}})

    assert approve("manager", 300).status_code == 403
    assert "'n' must be" in approve("editor", "lots").json()["text"]
    assert approve("editor", 300).json()["arguments"] == {"n": 300}
    record = client("u1").get(f"/v1/tasks/{waiting}").json()
    assert (record["value"], record["asked_arguments"], record["decided_by"]) == (300, {"n": 500}, "editor")


def test_an_approver_decides_a_programs_batch_and_does_not_see_its_result(serve):
    client = serve(echo(NUMBER, name="pay", risk="high"), code_mode=True)
    code = 'await asyncio.gather(*[call_tool("pay", {"n": n}) for n in (1, 2)])'
    paused = call(client("u1"), "run_code", code=code)
    (waiting,) = client("manager").get("/v1/approvals").json()
    assert [each["arguments"] for each in waiting["arguments"]["calls"]] == [{"n": 1}, {"n": 2}]
    assert client("u2").get(f"/v1/tasks/{paused['id']}").status_code == 404
    decided = client("manager").post(f"/v1/approvals/{waiting['id']}/approve").json()
    assert (decided["status"], decided["value"]) == ("ok", None)
    assert client("u1").get(f"/v1/tasks/{paused['id']}").json()["value"] == [{"n": 1}, {"n": 2}]
