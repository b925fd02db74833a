import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import func, select

from agent_reach import Context, ReachToolError
from agent_reach.programs import replay
from agent_reach.state.tables import journal
from tests.programs.shop import BATCH, LOOP, interrupt, run

ANN = Context(user="ann")
REFUNDS = LOOP.format(tool="refund")
BATCH_OF_REFUNDS = BATCH.format(tool="refund")


def journal_rows(reach):
    with reach.engine.state.stores._database.transaction(writing=False) as connection:
        return connection.scalar(select(func.count()).select_from(journal))


def test_a_paused_program_goes_on_elsewhere_with_the_same_reads(open_shop, store):
    outcome = run(open_shop(), f'await call_tool("send_coupon", {{"customer": 9}})\n{REFUNDS}', context=ANN)
    store.customers = 50
    other = open_shop()
    for customer in (1, 2, 3):
        (waiting,) = other.pending()
        assert (waiting.id, waiting.name, waiting.arguments, waiting.user) == (
            outcome.id,
            "refund",
            {"customer": customer},
            "ann",
        )
        outcome = other.approve(outcome.id)
    assert (outcome.status, outcome.value, other.pending(), journal_rows(other)) == ("ok", 3, [], 0)
    assert (store.reads, store.sent, store.refunded) == (1, [9], [1, 2, 3])


def test_deciding_a_pause_again_does_not_decide_the_next(reach, store):
    first = run(reach, REFUNDS)
    second = reach.approve(first.id)
    program = first.id.partition("-")[0]
    again = [
        reach.approve(first.id),
        reach.deny(first.id),
        reach.approve(program),
        reach.deny(program),
        reach.task(first.id),
    ]
    assert {(each.status, each.id) for each in again} == {("needs_approval", second.id)}
    assert store.refunded == [1]


def test_approvals_at_the_same_time_run_a_batch_once(open_shop, store):
    replicas = [open_shop(), open_shop()]
    paused = run(replicas[0], BATCH_OF_REFUNDS)
    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(lambda each: each.approve(paused.id), replicas * 2))
    assert ([each.value for each in outcomes], store.refunded) == ([3] * 4, [1, 2, 3])


def test_the_clock_and_random_numbers_are_the_same_after_a_pause(reach):
    seen = []
    reach.add(lambda text: seen.append(text), name="note", risk="medium")
    code = """
import random, time, datetime
await asyncio.sleep(0.01)
mark = f"{random.random()} {time.time()} {datetime.datetime.now()} {datetime.date.today()}"
await call_tool("note", {"text": mark})
await call_tool("refund", {"customer": 1})
mark
"""
    assert [reach.approve(run(reach, code).id).value] == seen
    assert abs(float(seen[0].split()[1]) - time.time()) < 60


def test_a_batch_shows_each_call_and_is_announced_once(reach, store):
    events = []
    reach.on("approval", events.append)
    paused = run(reach, BATCH_OF_REFUNDS)
    (waiting,) = reach.pending()
    assert [(call["name"], call["arguments"]) for call in waiting.arguments["calls"]] == [
        ("refund", {"customer": n}) for n in (1, 2, 3)
    ]
    assert (reach.approve(paused.id, by="eve").value, store.refunded) == (3, [1, 2, 3])
    reach.engine.callbacks.drain()
    assert [(event.status, event.data["id"]) for event in events] == [("waiting", paused.id), ("approved", paused.id)]


def test_the_calls_of_a_batch_can_be_decided_one_by_one(reach, store):
    paused = run(reach, BATCH_OF_REFUNDS.replace("customers])", "customers], return_exceptions=True)"))
    first, second, _ = (call["id"] for call in paused.arguments["calls"])
    assert reach.approve(paused.id, arguments={"customer": 7}).status == "invalid"
    assert reach.approve(second, arguments={"customer": "x"}).status == "invalid"
    assert reach.deny(first).id == reach.approve(second, arguments={"customer": 7}).id == paused.id
    assert (reach.pending()[0].arguments, store.refunded) == ({"customer": 3}, [])
    outcome = reach.approve(paused.id)
    assert (outcome.status, store.refunded) == ("ok", [7, 3])
    assert 'changed its arguments to {"customer":7}' in outcome.text
    assert "A person denied" in outcome.text


def test_a_denial_ends_a_program_that_does_not_catch_it(reach, store):
    outcome = reach.deny(reach.approve(run(reach, REFUNDS).id).id, "Too much")
    assert (outcome.status, store.refunded, reach.pending()) == ("refused", [1], [])
    assert "Too much" in outcome.text
    assert 'Done: refund({"customer":1})' in outcome.text


def test_always_covers_the_rest_of_a_program(reach, store):
    assert (reach.approve(run(reach, REFUNDS).id, always=True).value, store.refunded) == (3, [1, 2, 3])


def test_running_a_paused_program_again_gives_the_same_pause(reach, store):
    assert run(reach, REFUNDS).id == run(reach, REFUNDS).id
    assert "already waits for approval" in run(reach, f"{REFUNDS}\n").text
    assert (len(reach.pending()), store.reads) == (1, 2)


def test_a_pause_expires_and_says_what_has_happened(open_shop, store):
    reach = open_shop(approval_expiry=0.05)
    paused = run(reach, f'await call_tool("send_coupon", {{"customer": 9}})\n{BATCH_OF_REFUNDS}')
    time.sleep(0.06)
    outcome = reach.approve(paused.id)
    assert (outcome.status, store.refunded, journal_rows(reach)) == ("refused", [], 0)
    assert 'Done: send_coupon({"customer":9})' in outcome.text
    assert reach.approve(paused.arguments["calls"][0]["id"]).status == "refused"


def test_an_approved_call_that_cannot_run_goes_on_waiting(open_shop, store):
    frozen = set()

    def check(arguments, context):
        if arguments["customer"] in frozen:
            raise ReachToolError("That account is frozen.")

    reach = open_shop(refund={"check": check})
    paused = run(reach, BATCH_OF_REFUNDS)
    frozen.add(2)
    outcome = reach.approve(paused.id)
    assert (outcome.status, outcome.arguments, store.refunded) == ("needs_approval", {"customer": 2}, [1, 3])
    assert "frozen" in outcome.text
    assert reach.approve(outcome.id).status == "refused"
    frozen.clear()
    assert (reach.approve(outcome.id).value, store.refunded) == (3, [1, 3, 2])


def test_a_process_without_the_tools_does_not_spoil_a_program(reach, make, state, store):
    code = 'try:\n    await call_tool("refund", {"customer": 1})\nexcept RuntimeError:\n    pass'
    paused, bare = run(reach, code + LOOP.format(tool="send_coupon")), make(state=state)
    assert "lacks list_customers, refund, send_coupon" in bare.approve(paused.id).text
    assert "cannot go on here" in bare.deny(paused.id).text
    (stalled,) = reach.pending()
    assert (reach.approve(stalled.id).value, store.refunded, store.sent) == (3, [], [1, 2, 3])


def test_erasing_a_user_ends_their_paused_program(reach, store):
    paused = run(reach, REFUNDS, context=ANN)
    assert journal_rows(reach) == 1
    reach.erase(user="ann")
    assert (reach.approve(paused.id).status, journal_rows(reach), reach.pending(), store.refunded) == (
        "invalid",
        0,
        [],
        [],
    )


# Interruptions


@pytest.fixture
def slow_second_coupon(reach, store):
    """The coupon for customer 2 times out the first time, and never goes."""
    tries, over = [], threading.Event()

    def post_coupon(customer: int) -> None:
        tries.append(customer)
        if tries == [1, 2]:
            over.wait()
            raise ConnectionError
        store.sent.append(customer)

    reach.add(post_coupon, risk="medium", timeout=0.2)
    yield LOOP.format(tool="post_coupon")
    over.set()


@pytest.mark.parametrize(("happened", "sent"), [(True, [1, 3]), (False, [1, 2, 3])])
def test_a_program_waits_at_an_unknown_outcome_for_a_person(reach, store, slow_second_coupon, happened, sent):
    outcome = run(reach, slow_second_coupon)
    assert [(each.id, each.status) for each in reach.pending()] == [(outcome.id, "unknown")]
    assert (run(reach, slow_second_coupon).id, store.sent) == (outcome.id, [1])
    reach.resolve(outcome.id, happened=happened)
    assert store.sent == sent
    outcome = run(reach, slow_second_coupon)
    assert (outcome.value, store.sent, store.reads) == (3, sent, 1)
    assert "was not run again" in outcome.text


def test_a_program_that_caught_an_unknown_outcome_sees_it_again_after_a_pause(reach, store, slow_second_coupon):
    code = """
failed = []
for customer in (1, 2, 3):
    try:
        await call_tool("post_coupon", {"customer": customer})
    except RuntimeError:
        failed.append(customer)
await call_tool("refund", {"customer": failed[0]})
"""
    paused = run(reach, code)
    reach.resolve(reach.pending()[1].id, happened=False)
    assert (reach.approve(paused.id).status, store.sent, store.refunded) == ("ok", [1, 3], [2])


@pytest.mark.parametrize("options", [{}, {"conversation": "c"}, {"idempotency_key": "k"}])
def test_an_interrupted_program_goes_on_when_it_is_called_again(reach, store, options):
    code = interrupt(reach, **options)
    assert store.sent == [1]
    assert (run(reach, code, **options).value, store.sent, store.reads, reach.pending()) == (3, [1, 2, 3], 1, [])


def test_a_person_can_end_an_interrupted_program(reach, store):
    interrupt(reach)
    (stalled,) = reach.pending()
    assert (stalled.status, stalled.name) == ("needs_approval", "run_code")
    assert [reach.deny(stalled.id).status, reach.approve(stalled.id).status] == ["refused", "refused"]
    assert (store.sent, reach.pending(), journal_rows(reach)) == ([1], [], 0)


def test_a_caller_with_fewer_scopes_does_not_get_an_interrupted_programs_reads(reach, store):
    code = interrupt(reach, context=Context(user="ann", scopes=["crm"]))
    run(reach, code, context=ANN)
    assert store.reads == 2


def test_a_program_that_runs_too_long_stops_between_calls_and_can_go_on(reach, store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(replay, "SECONDS_AT_A_STRETCH", 0)
        outcome = run(reach, LOOP.format(tool="send_coupon"))
    assert outcome.status == "cancelled"
    assert "exactly the same code" in outcome.text
    assert (run(reach, LOOP.format(tool="send_coupon")).value, store.sent) == (3, [1, 2, 3])


def test_approving_one_call_of_a_batch_twice_does_not_run_it_ahead_of_the_others(reach, store):
    paused = run(reach, BATCH_OF_REFUNDS)
    second = paused.arguments["calls"][1]["id"]
    assert [reach.approve(second).id for _ in range(2)] == [paused.id] * 2
    assert store.refunded == []
    assert (reach.approve(paused.id).value, store.refunded) == (3, [1, 2, 3])


def test_a_programs_own_retry_does_not_repeat_a_write_that_finished_late(reach, store):
    timed_out = threading.Event()

    def ship(order: int) -> None:
        store.sent.append(order)
        timed_out.wait(5)

    def wait_for_late_result() -> None:
        timed_out.set()
        while any(each.status == "unknown" for each in reach.pending()):
            time.sleep(0.01)

    reach.add(ship, risk="medium", timeout=0.05)
    reach.add(wait_for_late_result, risk="low", timeout=5)
    code = """
for customer in (1, 2):
    try:
        await call_tool("ship", {"order": 7})
    except RuntimeError as error:
        said = str(error)
        await call_tool("wait_for_late_result")
        await call_tool("refund", {"customer": customer})
said
"""
    outcome = reach.approve(reach.approve(run(reach, code).id).id)
    assert store.sent == [7]
    assert "was not repeated" in outcome.value
