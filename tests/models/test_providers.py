import asyncio
import json
import logging
import socket
import threading

import pytest

from agent_reach import Agent, ModelError, ReachConfig, Tool, Usage
from agent_reach.models.endpoint import Endpoint
from tests.helpers import echo, run_reach, write
from tests.model_server import ModelServer, calls, event_stream
from tests.models.conftest import SERVERS

STOCK = echo({"sku": {"type": "string"}}, ["sku"], name="get_stock")
OTHERS = ["kimi", "glm", "doubao", "openrouter", "azure"]
THREE_APIS = pytest.mark.parametrize("provider", ["openai", "anthropic", "openai-responses"])


@pytest.mark.parametrize(
    ("model", "name", "url", "variable"),
    [
        ("gpt-6-sol", "gpt-6-sol", "https://api.openai.com/v1", "OPENAI_API_KEY"),
        ("ft:gpt-4.1:shop", "ft:gpt-4.1:shop", "https://api.openai.com/v1", "OPENAI_API_KEY"),
        ("deepseek:deepseek-flash", "deepseek-flash", "https://api.deepseek.com", "DEEPSEEK_API_KEY"),
        ("Qwen:qwen-plus", "qwen-plus", "https://dashscope.aliyuncs.com/compatible-mode/v1", "DASHSCOPE_API_KEY"),
        ("claude-opus-5-5", "claude-opus-5-5", "https://api.anthropic.com", "ANTHROPIC_API_KEY"),
        ("kimi:kimi-k3", "kimi-k3", "https://api.moonshot.cn/v1", "MOONSHOT_API_KEY"),
        ("glm-5.3", "glm-5.3", "https://open.bigmodel.cn/api/paas/v4", "ZHIPUAI_API_KEY"),
        ("doubao:ep-1", "ep-1", "https://ark.cn-beijing.volces.com/api/v3", "ARK_API_KEY"),
        ("openrouter:z-ai/glm-5.3:free", "z-ai/glm-5.3:free", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
        ("ollama:qwen3:8b", "qwen3:8b", "http://localhost:11434/v1", "OLLAMA_API_KEY"),
    ],
)
def test_the_name_picks_the_address_and_the_key(monkeypatch, model, name, url, variable):
    monkeypatch.setenv("OPENAI_API_KEY", "meant for OpenAI")
    monkeypatch.setenv(variable, "own")
    endpoint = Endpoint.of(ReachConfig(model=model))
    assert endpoint.model == name
    assert endpoint.url == url
    assert endpoint.checked_key() == "own"


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"model": "deepseek:deepseek-flash"}, "Set DEEPSEEK_API_KEY"),
        ({"model": "anthropic:claude-opus-5-5"}, "Set ANTHROPIC_API_KEY"),
        ({"model": "deepsek:deepseek-flash"}, "Did you mean 'deepseek'"),
        ({"model": "azure:shop"}, "Set AZURE_OPENAI_ENDPOINT or base_url"),
        ({"model": "kimi-k3"}, "Set MOONSHOT_API_KEY"),
        ({"base_url": "localhost:8000"}, "not a web address"),
        ({"api_key": "你的密钥"}, "characters that no key has"),
    ],
)
def test_settings_that_cannot_work_say_what_to_do(settings, complaint):
    with pytest.raises(ModelError, match=complaint):
        Endpoint.of(ReachConfig(**settings)).checked_key()


@pytest.mark.parametrize("path", ["", "/", "/openai", "/openai/v1/", "/openai/deployments/a/responses?api-version=1"])
def test_any_address_of_an_azure_resource_leads_to_its_api(monkeypatch, path):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", f"https://shop.openai.azure.com{path}")
    endpoint = Endpoint.of(ReachConfig(model="azure:a"))
    assert endpoint.url == "https://shop.openai.azure.com/openai/v1"
    with pytest.raises(ModelError, match="Set AZURE_OPENAI_API_KEY"):
        endpoint.checked_key()


def test_a_providers_address_without_its_prefix_still_gets_the_usual_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "usual")
    assert Endpoint.of(ReachConfig(model="kimi-k3", base_url="https://api.moonshot.cn/v1")).checked_key() == "usual"


def test_claude_keeps_its_list_of_tools_behind_openrouter():
    models = ["openrouter:anthropic/claude-sonnet-5.6", "openrouter:z-ai/glm-5.3"]
    assert [Endpoint.of(ReachConfig(model=model)).exposure for model in models] == ["frozen", "sticky"]


@pytest.mark.parametrize("provider", [*SERVERS, *OTHERS])
def test_a_conversation_is_replayed_as_its_provider_needs_also_after_a_restart(make_agent, server, say):
    server.script = [[calls("get_stock", {"sku": "K2"}), calls("get_stock", {"sku": "键盘"})], "Both are there."]
    reply = say(make_agent(STOCK, state="state.db"), "stock?")
    assert reply.text == "Both are there."
    assert [outcome.value["sku"] for outcome in reply.calls] == ["K2", "键盘"]
    assert reply.usage.requests == 2
    assert reply.usage.input_tokens == 200
    assert reply.usage.cached_tokens == 120
    assert reply.usage.output_tokens == 14
    say(make_agent(STOCK, state="state.db"), "thanks")
    marks = ("reasoning_content", "thought_signature", '"signature"', "encrypted_content")
    assert any(mark in json.dumps(server.requests[-1]) for mark in marks) == (getattr(server, "flavour", 0) != "openai")


@pytest.mark.parametrize("successor", SERVERS)
def test_a_conversation_can_change_providers(make_agent, server, closing, successor):
    server.script = [calls("get_stock", {"sku": "K2"}), "It is there."]
    make_agent(STOCK, state="state.db").chat("stock?")
    other = closing(SERVERS[successor]())
    assert (
        make_agent(STOCK, state="state.db", model=f"{successor}:other", base_url=other.url).chat("ok").text == "Hello."
    )
    assert "It is there." in json.dumps(other.requests[0])


@pytest.mark.parametrize("provider", OTHERS)
def test_a_provider_takes_the_calls_of_another_and_nothing_meant_for_openai(make_agent, server, closing, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-private")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-private")
    earlier = closing(ModelServer())
    earlier.script = [calls("get_stock", {"sku": "K2"}), "It is there."]
    make_agent(STOCK, state="state.db", model="openai:m", base_url=earlier.url).chat("stock?")
    assert make_agent(STOCK, state="state.db", api_key="own").chat("ok").text == "Hello."
    assert "private" not in str(server.last_headers)


def test_a_stream_gives_text_and_tool_events_in_order(make_agent, server):
    server.script = [calls("get_stock", {"sku": "K2"}), "It is there."]
    events = list(make_agent(STOCK).stream("stock?"))
    assert [event.kind for event in events] == ["call", "outcome", *["text"] * 4, "reply"]
    assert events[0].name == "get_stock"
    assert events[0].call_id == events[1].call_id
    assert events[1].outcome.status == "ok"
    assert "".join(map(str, events)) == events[-1].reply.text == "It is there."


@THREE_APIS
@pytest.mark.parametrize("is_async", [False, True])
def test_leaving_a_stream_cancels_its_turn_and_the_history_stays_valid(make_agent, server, is_async):
    async def get_slowly():
        await asyncio.sleep(60)

    async def leave():
        await anext(events := agent.astream("go"))
        await events.aclose()

    server.script = [calls("get_slowly"), "Yes."]
    agent = make_agent(get_slowly, default_timeout=60)
    asyncio.run(leave()) if is_async else next(agent.stream("go"))
    assert agent.chat("still there?").text == "Yes."
    assert "cancelled" in json.dumps(server.requests[-1])


@pytest.mark.parametrize("provider", ["openai"])
def test_an_inline_tool_runs_on_the_thread_that_reads_the_stream(make_agent, server):
    server.script = [calls("get_thread"), "Done."]
    *_, last = make_agent(Tool("get_thread", handler=lambda: threading.get_ident(), inline=True)).stream("go")
    assert last.reply.calls[0].value == threading.get_ident()


@pytest.mark.slow
@THREE_APIS
def test_the_command_streams_and_reports_use(server, provider):
    server.script = [calls("get_stock"), "It is \x1b[2Jthere."]
    tools = write("t.py", "def get_stock():\n    print('noise')\n    return 3")
    write("reach.toml", 'encoder = "keywords"')
    result = run_reach("chat", "stock?", "-t", tools, "--model", f"{provider}:m", "--base-url", server.url)
    assert result.stdout == "It is \\x1b[2Jthere.\n"
    assert "get_stock: ok\n  200 tokens in (120 cached), 14 out" in result.stderr


@THREE_APIS
@pytest.mark.parametrize(
    ("status", "said", "complaint"),
    [
        (401, "invalid key sk-secret", r"Check the API key in \w+_API_KEY.*invalid key \*\*\*"),
        (404, "no such model", "has the model 'some-model'"),
        (400, "prompt is too long: 210000 tokens", "Set context_window"),
        (400, "This model's maximum context length is 8192 tokens", "Set context_window"),
    ],
)
def test_a_refusal_says_what_to_do(make_agent, server, status, said, complaint):
    server.script = [(status, {"error": {"message": said}})]
    with pytest.raises(ModelError, match=complaint):
        make_agent(api_key="sk-secret").chat("hi")
    assert len(server.requests) == 1


@THREE_APIS
def test_a_dead_address_is_named(make_agent):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(ModelError, match=r"Cannot reach http://127\.0\.0\.1.*Check base_url"):
            make_agent(base_url=f"http://127.0.0.1:{unheard.getsockname()[1]}").chat("hi")


@THREE_APIS
def test_only_the_sdk_retries(make_agent, server):
    server.script = [(503, {}, {"retry-after-ms": "1"})]
    with pytest.raises(ModelError, match="Try again later"):
        make_agent().chat("hi")
    assert len(server.requests) == 3


@THREE_APIS
def test_an_error_in_the_middle_of_a_stream_raises_and_saves_nothing(make_agent, server):
    server.script = [event_stream([{"type": "error", "error": {"message": "Overloaded"}}]), "Hello."]
    agent = make_agent()
    with pytest.raises(ModelError, match="Overloaded"):
        list(agent.stream("first"))
    agent.chat("second")
    assert "first" not in json.dumps(server.requests[-1])


def test_steps_and_plans_work_and_report_their_use(make_agent, server, caplog):
    caplog.set_level(logging.INFO, "agent_reach.models")
    server.script = ['{"tool": "get_stock", "arguments": {"sku": "K2"}}']
    run = make_agent(STOCK).run(["get the stock of K2"])
    assert run.status == "ok"
    assert run.usage.requests == 1
    assert caplog.records[-1].cached_tokens == 60


@THREE_APIS
def test_options_reach_the_server(make_agent, server):
    make_agent(model_options={"metadata": {"user_id": "u"}}, max_answer_tokens=77).chat("hi")
    assert server.requests[0]["metadata"] == {"user_id": "u"}
    assert 77 in server.requests[0].values()


def test_what_is_meant_for_openai_goes_to_nobody_else(monkeypatch, closing):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-private")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-private")
    local = closing(ModelServer())
    assert closing(Agent(ReachConfig(model="vllm:m", base_url=local.url))).chat("hi").usage == Usage(1, 100, 60, 0, 7)
    assert "private" not in str(local.last_headers)


@pytest.mark.parametrize("provider", ["anthropic"])
def test_claudes_stop_reasons(make_agent, server):
    def stopped(reason, block):
        return 200, {"content": [block], "stop_reason": reason}

    use = {"type": "tool_use", "id": "t1", "name": "get_stock", "input": {"sku": "K"}}
    server.script = [stopped("schema_enforcement_failed", use), stopped("max_tokens", use), "Sorry."]
    assert [outcome.status for outcome in make_agent(STOCK).chat("stock?").calls] == ["invalid", "invalid"]
    server.check = lambda request: None  # a paused turn is the one request that may end with the assistant
    server.script = [
        stopped("pause_turn", {"type": "text", "text": "One, "}),
        stopped("end_turn", {"type": "text", "text": "two."}),
    ]
    assert make_agent().chat("count").text == "One, two."


KEY = "sk-" + "A1b2" * 12


@pytest.mark.parametrize(
    "response",
    [(200, {"msg": f"invalid token {KEY}"}), (401, {"error": {"message": f"{'x' * 470} {KEY}"}})],
    ids=["in place of an answer", "where the quote is cut"],
)
def test_no_part_of_the_key_is_quoted(make_agent, server, response):
    server.script = [response]
    with pytest.raises(ModelError) as raised:
        make_agent(api_key=KEY).chat("go")
    assert "***" in str(raised.value)
    assert KEY[:8] not in str(raised.value)


def test_an_error_in_place_of_an_answer_is_quoted(make_agent, server):
    server.script = [(200, {"type": "error", "error": {"message": "no channel is free"}})]
    with pytest.raises(ModelError, match="It said: no channel is free"):
        make_agent().chat("go")


def test_a_message_that_cannot_fit_is_not_sent_and_costs_no_history(make_agent, server):
    agent = make_agent(context_window=4096)
    agent.chat("remember 7")
    with pytest.raises(ModelError, match=r"context_window .*4,096"):
        agent.chat("word " * 20_000)
    agent.chat("which number?")
    assert len(server.requests) == 2
    assert "remember 7" in json.dumps(server.requests[-1])


def test_a_call_by_a_name_that_is_not_legal_leaves_the_history_valid(make_agent, server, say):
    server.script = [calls("functions.ping"), "Done."]
    assert say(make_agent(echo({}, name="ping")), "go").text == "Done."
