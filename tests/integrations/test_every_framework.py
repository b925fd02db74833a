import asyncio
import json
import sys
from copy import copy
from importlib import import_module

import pytest

from agent_reach import ConfigError, Context, DefinitionError, Depends
from tests.helpers import ROOT, SHOP, directory_in
from tests.integrations.drivers import ANN, LangChain
from tests.model_server import calls

STOCK = "Is the K2 keyboard in stock?"
PAY = "Pay 5 to the supplier"


def book_table(guests: int) -> str:
    """Book a table at a restaurant."""
    return f"A table for {guests!r}."


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay_supplier(paid):
    def pay_supplier(amount: int) -> str:
        """Pay a supplier."""
        paid.append(amount)
        return f"Paid {amount}."

    return pay_supplier


def test_the_model_sees_the_route_and_the_tools_that_were_kept(driver, make, server):
    shop = make(SHOP, context_budget_tokens=200)
    driver(shop, kept=[book_table]).ask(STOCK)
    sent = {tool["function"]["name"]: tool["function"] for tool in server.requests[0]["tools"]}
    routed = [tool["function"] for tool in shop.route(STOCK).schemas()]
    assert sent.keys() == {"book_table", *(function["name"] for function in routed)}
    assert [sent[each["name"]]["description"] for each in routed] == [each["description"] for each in routed]


def test_what_is_found_can_be_called_and_is_carried_to_a_follow_up(driver, shop, server):
    server.script = [calls("find_tools", {"query": "book a table"}), calls("book_table", {"guests": "2"}), "Done."]
    agent = driver(shop, [book_table])
    agent.ask("Thanks!")
    agent.ask("And again?")
    assert ["book_table" in server.tool_names(step) for step in range(4)] == [False, True, True, True]
    assert server.texts("tool")[-1] == "A table for 2."


def test_loop_detection_applies_within_a_turn_and_resets_with_the_next(driver, shop, server):
    asking = [calls("internal_stock_api", {"sku": "K2"}) for _ in range(5)]
    server.script = [*asking[:4], "Yes.", asking[4], "Yes."]
    agent = driver(shop, conversation=lambda _: "c1")
    agent.ask(STOCK)
    agent.ask(STOCK)
    assert ["same result" in text for text in server.texts("tool")] == [False, False, False, True, False]


def test_bad_arguments_are_explained_by_the_guard(driver, shop, server):
    server.script = [*(calls("book_table", {"guest": 2}) for _ in range(3)), "Sorry."]
    driver(shop, [book_table]).ask("Book a table")
    assert all("Did you mean 'guests'?" in text for text in server.texts("tool"))


def test_a_tool_that_was_handed_over_is_retried_and_its_errors_are_hidden(driver, make, server):
    errors = [KeyError("secret"), ConnectionError()]

    def get_rate() -> str:
        """Get the exchange rate."""
        raise errors.pop()

    server.script = [calls("get_rate"), "Sorry."]
    driver(make(), [get_rate]).ask("Get the exchange rate")
    assert not errors
    assert "an internal error" in server.texts("tool")[0]


def test_a_long_result_is_cut_and_can_be_read_on(driver, make, server):
    def list_rooms() -> str:
        """List the rooms."""
        return "\n".join(f"room {number}" for number in range(500))

    def reading_on(_):
        return calls("read_result", {"result_id": server.texts("tool")[0].split('"')[1]})

    server.script = [calls("list_rooms"), reading_on, "Many."]
    driver(make(max_output_tokens=200), [list_rooms]).ask("List the rooms")
    assert ["read_result" in server.tool_names(step) for step in (0, 1)] == [False, True]
    assert "[Page 2" in server.texts("tool")[1]


def test_concurrent_runs_keep_their_own_callers(driver, shop, server, run):
    both = asyncio.Barrier(2)

    async def get_own_name(runtime: driver.Injected[Context]) -> str:
        """Get the name of the user."""
        await both.wait()
        return driver.carried(runtime).user

    def answering(request):
        said = request["messages"][-1]
        return calls("get_own_name") if said["role"] == "user" else said["content"]

    async def together():
        callers = [ANN, Context(user="boss", scopes=["manager"])]
        await asyncio.gather(*(agent.aask(f"{who.user}: get_own_name, and sales_report", who) for who in callers))

    server.script, agent = [answering], driver(shop, [get_own_name])
    run(together())
    last = [step for step in range(4) if server.texts("tool", step)]
    seen = {
        (server.texts("user", step)[0][:3], server.texts("tool", step)[0], "sales_report" in server.tool_names(step))
        for step in last
    }
    assert seen == {("ann", "ann", False), ("bos", "boss", True)}


def test_a_function_can_name_the_caller(driver, shop, server):
    driver(shop, context=lambda _: Context(scopes=["manager"])).ask("sales_report")
    assert "sales_report" in server.tool_names(0)


def test_a_tool_that_was_handed_over_stays_with_its_agent(driver, shop, server):
    driver(shop, [book_table]).ask("Book a table")
    driver(shop).ask("Book a table")
    assert ["book_table" in server.tool_names(step) for step in (0, 1)] == [True, False]
    assert shop.call("book_table", {"guests": 2}).status == "refused"


def test_streaming(driver, shop, server, run):
    server.script = [calls("internal_stock_api", {"sku": "K2"}), "It is in stock."]
    assert run(driver(shop).stream(STOCK)) == "It is in stock."
    assert json.loads(server.texts("tool")[0]) == shop.call("internal_stock_api", {"sku": "K2"}).value


@pytest.mark.parametrize("is_handed", [True, False])
def test_a_high_risk_call_waits_and_runs_once_even_in_another_process(
    driver, make, server, pay_supplier, paid, is_handed, state
):
    def start(saved):
        reach = make(SHOP, *[pay_supplier] * (not is_handed), state=state, learning="off")
        return driver(reach, [pay_supplier] * is_handed, saved=saved)

    server.script = [calls("find_tools", {"query": PAY}), calls("pay_supplier", {"amount": 5}), "Done."]
    first = start(None)
    assert first.ask("Thanks!") == ["pay_supplier"]
    assert paid == []
    for _ in range(2):
        assert start(first.saved if driver is LangChain else copy(first.saved)).decide(True) == []
        assert (paid, server.texts("tool")[-1]) == ([5], "Paid 5.")
    assert len(server.tool_names(-1)) < 10


def test_middleware_sees_a_call_and_an_approved_call_once_each(driver, shop, server, pay_supplier):
    seen = []
    shop.use(lambda call, proceed: seen.append(call.name) or proceed())
    server.script = [calls("internal_stock_api", {"sku": "K2"}), calls("pay_supplier", {"amount": 5}), "Done."]
    agent = driver(shop, [pay_supplier])
    agent.ask("internal_stock_api, pay_supplier")
    assert seen == ["internal_stock_api"]
    agent.decide(True)
    assert seen == ["internal_stock_api", "pay_supplier"]


def test_a_tool_gets_its_dependencies_once_it_is_approved(driver, make, server, paid):
    def account(context: Context):
        yield context.user
        paid.append("closed")

    def pay_supplier(amount: int, payer: str = Depends(account)) -> None:
        """Pay a supplier."""
        paid.append((payer, amount))

    server.script = [calls("pay_supplier", {"amount": 5}), "Done."]
    agent = driver(make(pay_supplier))
    agent.ask(PAY)
    assert (paid, "payer" in json.dumps(server.requests[0])) == ([], False)
    agent.decide(True)
    assert paid == [(ANN.user, 5), "closed"]


def test_a_rejected_call_does_not_run_and_waits_nowhere(driver, shop, server, pay_supplier, paid):
    server.script = [calls("pay_supplier", {"amount": 5}), "I may not."]
    agent = driver(shop, [pay_supplier])
    agent.ask(PAY)
    assert (agent.decide(False), paid, shop.engine.state.stores.ledger.pending()) == ([], [], [])
    assert "Too much." in server.texts("tool")[0]
    assert server.tool_names(1) == server.tool_names(0)


@pytest.mark.parametrize("conversation", [None, lambda _: "c1"], ids=["unnamed", "named"])
def test_a_rejected_call_is_not_asked_about_again_until_the_next_turn(driver, make, server, pay_supplier, conversation):
    paying = [calls("pay_supplier", {"amount": 5}) for _ in range(3)]
    server.script = [*paying[:2], "I may not.", paying[2]]
    agent = driver(make(pay_supplier), conversation=conversation)
    assert agent.ask(PAY) == ["pay_supplier"]
    assert agent.decide(False) == []
    assert "denied by a person" in server.texts("tool")[1]
    assert agent.ask(PAY) == ["pay_supplier"]


def test_an_approved_call_never_waits_a_second_time(driver, make, server, pay_supplier, paid, caplog, state):
    reach = make(state=state, overrides={"pay_*": {"rate_limit": "1/hour"}})
    agent = driver(reach, [pay_supplier])
    for amount in (5, 6):
        server.script = [calls("pay_supplier", {"amount": amount}), "Done."]
        agent.ask(PAY)
        agent.decide(True)
    assert "limited to 1/hour" in server.texts("tool")[1]
    assert (paid, reach.engine.state.stores.ledger.pending(), "waits for approval" in caplog.text) == ([5], [], False)


def test_a_new_approval_is_not_taken_for_an_old_one_with_the_same_id(driver, make, server, pay_supplier, paid):
    reach = make(pay_supplier)
    for _ in range(2):
        server.script, agent = [calls("pay_supplier", {"amount": 5}, id="call_0"), "Done."], driver(reach)
        agent.ask(PAY)
        agent.decide(True)
    assert paid == [5, 5]


def test_a_resumed_run_keeps_what_it_found(driver, shop, server, pay_supplier):
    server.script = [calls("find_tools", {"query": "get_weather"}), calls("pay_supplier", {"amount": 5}), "Done."]
    agent = driver(shop, [pay_supplier])
    agent.ask(PAY)
    agent.decide(True)
    assert ["get_weather" in server.tool_names(step) for step in range(3)] == [False, True, True]
    assert shop.stats().overall.routes == 1


def test_loop_detection_holds_across_an_approval(driver, shop, server, pay_supplier):
    booking = [calls("create_booking", {"guests": 2}) for _ in range(2)]
    server.script = [booking[0], calls("pay_supplier", {"amount": 5}), booking[1], "Done."]
    shop.add(book_table, name="create_booking")
    agent = driver(shop, [pay_supplier], conversation=lambda _: "c1")
    agent.ask("create_booking, pay_supplier")
    agent.decide(True)
    assert "was not repeated" in server.texts("tool")[-1]


def test_an_approved_call_teaches_routing_like_any_other(driver, make, server, pay_supplier):
    server.script = [calls("find_tools", {"query": PAY}), calls("pay_supplier", {"amount": 5}), "Done."]
    reach = make(SHOP, pay_supplier, router_top_k=1)
    agent = driver(reach, conversation=lambda _: "c1")
    assert agent.ask(STOCK) == ["pay_supplier"]
    assert reach.learned() == []
    agent.decide(True)
    assert [example.query for example in reach.learned("pay_supplier")] == [STOCK]


def test_a_permission_that_is_lost_while_a_call_waits_stops_it(driver, make, server, pay_supplier, paid):
    server.script = [calls("pay_supplier", {"amount": 5}), "I may not."]
    agent = driver(make(pay_supplier, overrides={"pay_*": {"scopes": ["payer"]}}))
    assert agent.ask(PAY, Context(user="ann", scopes=["payer"])) == ["pay_supplier"]
    assert (agent.decide(True), paid, "pay_supplier" in server.tool_names(1)) == ([], [], False)


def test_the_tools_of_an_mcp_server_are_routed_and_approved(make, server):
    server.script = [calls("library__lend", {"title": "Dune"}), "Done."]
    agent = LangChain(make(ROOT / "examples/mcp/mcp.json"))
    assert agent.ask("Lend me the book Dune") == ["library__lend"]
    assert agent.decide(True) == []
    assert "library__lend" in server.tool_names(0)
    assert server.texts("tool") == ["Dune is lent."]


def test_nobody_is_asked_about_a_call_that_cannot_run(driver, shop, server, pay_supplier):
    server.script = [calls("pay_supplier", {"amount": "lots"}), "Sorry."]
    assert driver(shop, [pay_supplier]).ask(PAY) == []


def test_settings_reach_the_tools_that_were_handed_over(driver, make, server, pay_supplier, paid):
    server.script = [calls("pay_supplier", {"amount": 5}), "Done."]
    assert driver(make(overrides={"pay_*": {"risk": "medium"}}), [pay_supplier]).ask(PAY) == []
    assert paid == [5]


def test_mistakes_are_named(driver, make):
    with pytest.raises(TypeError, match="reach must be a Reach, not list"):
        driver([book_table])
    with pytest.raises(TypeError, match="context must be a function"):
        driver(make(), context=ANN)
    with pytest.raises(DefinitionError, match="already has a tool named 'book_table'"):
        driver(make(book_table), [book_table]).ask("Hello")


@pytest.mark.parametrize(
    ("module", "package"),
    [("pydantic_ai", "pydantic_ai"), ("langchain", "langchain.agents.middleware"), ("openai_agents", "agents")],
)
def test_a_missing_extra_names_its_command(monkeypatch, module, package):
    monkeypatch.delitem(sys.modules, f"agent_reach.integrations.{module}")
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ConfigError, match=rf"pip install '.\[{module.replace('_', '-')}\]'"):
        import_module(f"agent_reach.integrations.{module}")


def relayed(name, **arguments):
    return calls("call_tool", {"name": name, "arguments": arguments})


def test_a_tool_in_the_directory_runs_at_once_and_a_wrong_guess_gets_its_definition(driver, shop, server):
    server.script = [
        relayed("book_table"),
        relayed("book_table", guests=2),
        relayed("internal_stock_api", sku="K2"),
        "OK.",
    ]
    driver(shop, [book_table]).ask("Thanks!")
    assert "book_table(guests)" in directory_in(server.requests[0]["tools"])
    guessed, booked, stock = server.texts("tool")
    assert "Book a table at a restaurant." in guessed.partition("Its definition")[2]
    assert booked == "A table for 2."
    assert "warehouse" in stock


def test_call_tool_does_not_get_round_approval(driver, shop, server, pay_supplier, paid):
    server.script = [relayed("pay_supplier", amount=5), calls("pay_supplier", {"amount": 5}), "Paid."]
    agent = driver(shop, [pay_supplier])
    assert agent.ask("Thanks!") == ["pay_supplier"]
    assert paid == []
    server.script = ["Paid."]
    agent.decide(True)
    assert paid == [5]


def test_in_code_mode_run_code_is_offered_with_the_types_that_a_program_gets(driver, make, server):
    def count_rooms() -> list[int]:
        """Count the rooms of each floor."""
        return [2, 3]

    server.script = [calls("run_code", {"code": "sum(await call_tool('count_rooms', {}))"}), "Five."]
    driver(make(count_rooms, code_mode=True), [book_table]).ask("count_rooms and book_table")
    sent = {tool["function"]["name"]: tool["function"]["description"] for tool in server.requests[0]["tools"]}
    assert "call_tool(name, arguments)" in sent["run_code"]
    assert sent["count_rooms"].endswith("-> integer[]")
    assert sent["book_table"].endswith("(not callable in run_code)")
    assert server.texts("tool") == ["5"]


def test_a_paused_program_waits_in_the_ledger(driver, make, server, pay_supplier, paid):
    reach = make(code_mode=True)
    reach.add(pay_supplier, risk="high")
    server.script = [calls("run_code", {"code": "await call_tool('pay_supplier', {'amount': 5})"}), "It waits."]
    driver(reach).ask(PAY)
    assert not paid
    (waiting,) = reach.pending()
    assert reach.approve(waiting.id).text == "Paid 5."
    assert paid == [5]


def test_a_frameworks_own_run_code_works_unless_code_mode_is_on(driver, make, server):
    def run_code(code: str) -> str:
        """Run code on the build server."""
        return f"Ran {code}."

    server.script = [calls("run_code", {"code": "x"}), "Done."]
    driver(make(), [run_code]).ask("run_code")
    assert server.texts("tool") == ["Ran x."]
    with pytest.raises(DefinitionError, match=r"already has a tool named 'run_code'\. Rename"):
        driver(make(code_mode=True), [run_code]).ask("run_code")
