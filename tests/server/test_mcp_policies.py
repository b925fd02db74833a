"""`needs_approval`, `check` and changed arguments in the gateway, through the official client."""

import json

import pytest

from agent_reach import ReachToolError
from tests.gateways import MODES, Served, answering, on_stdio, talk, use
from tests.helpers import run_reach, write
from tests.mcp_servers import Scripted, config, tool
from tests.sources.openapi.servers import Recorder
from tests.sources.openapi.writing import body, document, fields, one

AMOUNT = fields("amount", amount={"type": "integer"})
TOO_MUCH = "That is more than was paid."


def is_large(arguments, context):
    return arguments["amount"] > 100


def at_most_1000(arguments, context):
    if arguments["amount"] > 1000:
        raise ReachToolError(TOO_MUCH)


def outcome(result):
    return result.meta["agent-reach/outcome"]


def over_http(clients):
    return Served(None, clients.url, "owner".ljust(16, "-")).mcp()


@pytest.fixture
def bank():
    return Scripted(tools=[tool("refund", annotations=None, inputSchema=AMOUNT)])


@pytest.mark.parametrize("mode", MODES)
def test_over_http_the_user_is_asked_only_about_a_large_call_that_passes_the_check(serve, bank, mode):
    async def conversation(client):
        return [await use(client, "bank__refund", amount=amount) for amount in (5, 5000, 500)]

    clients, asked = serve(config(bank=bank)), []
    clients.reach.add_overrides("bank__refund", needs_approval=is_large, check=at_most_1000)
    results = talk(over_http(clients), conversation, mode=mode, elicitation_callback=answering("accept", asked))
    assert [outcome(result)["status"] for result in results] == ["ok", "refused", "ok"]
    assert results[1].content[0].text == TOO_MUCH
    assert ['"amount": 500\n' in question for question in asked] == [True]
    assert bank.events("called") == ["refund"] * 2


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("when", ["later", "while the dialog is open"])
def test_a_client_learns_what_an_api_was_really_sent(serve, closing, mode, when):
    def approve_elsewhere():
        (waiting,) = clients.reach.pending()
        edited = {"arguments": {"amount": 300}}
        clients("editor").post(f"/v1/approvals/{waiting.id}/approve", json=edited).raise_for_status()

    async def answer(context, question):
        if when != "later":
            approve_elsewhere()
        return await answering("cancel" if when == "later" else "accept")(context, question)

    async def conversation(client):
        result = await use(client, name, amount=500)
        if when == "later":
            approve_elsewhere()
            result = await client.call_tool("get_task", {"task_id": outcome(result)["id"]})
        return result

    api = closing(Recorder())
    paths = one("post", requestBody=body(AMOUNT))
    clients = serve(write("api.json", json.dumps(document(paths, servers=[{"url": api.url}]))))
    (name,) = clients.reach.tools
    clients.reach.add_overrides(name, needs_approval=is_large)
    result = talk(over_http(clients), conversation, mode=mode, elicitation_callback=answer)
    assert outcome(result)["status"] == "ok"
    assert result.content[0].text.count('changed its arguments to {"amount":300}') == 1
    assert [json.loads(request.body) for request in api.seen] == [{"amount": 300}]


@pytest.mark.slow
def test_on_stdio_the_policies_come_from_a_python_file_and_a_flag_from_the_settings(bank):
    config(bank=bank, notes=Scripted("notes"))
    write("reach.toml", '[overrides."notes__*"]\nneeds_approval = true')
    policies = """
        from agent_reach import Reach

        def is_large(arguments, context):
            return arguments["amount"] > 100

        reach = Reach(tools=["mcp.json"])
        reach.add_overrides("bank__refund", needs_approval=is_large, check=lambda given, _: given["amount"] <= 1000)
    """
    options = ["--tools", str(write("policies.py", policies)), "--tools", "mcp.json"]

    async def conversation(client):
        results = [await use(client, "notes__a"), await use(client, "is_large")]
        results += [await use(client, "bank__refund", amount=amount) for amount in (5, 5000, 500)]
        call_id = outcome(results[-1])["id"]
        assert run_reach("approvals", "approve", call_id, "--arguments", '{"amount": 300}', *options).returncode == 0
        return [*results, await client.call_tool("get_task", {"task_id": call_id})]

    results = talk(on_stdio(*options), conversation)
    statuses = [outcome(result)["status"] for result in results]
    assert statuses == ["needs_approval", "invalid", "ok", "refused", "needs_approval", "ok"]
    assert 'changed its arguments to {"amount":300}' in results[-1].content[0].text
    assert bank.events("called") == ["refund"] * 2
