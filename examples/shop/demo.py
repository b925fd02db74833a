"""Routes real requests and runs guarded calls on the shop. It needs no API key."""

from pathlib import Path

from agent_reach import Reach

REQUESTS = [
    "客户A2041上个月买过什么？还有，仓库里有现货可以今天寄出吗？",
    "后天去杭州要不要带外套",
    "Where is my parcel? It should have arrived yesterday.",
]
CALLS = [
    ("A number sent as text is converted", "query_recent_orders", '{"customer_id": "A2041", "days": "7"}'),
    ("A limit from the docstring is enforced", "query_recent_orders", '{"customer_id": "A2041", "days": 900}'),
    ("A misnamed parameter is pointed out", "query_recent_orders", '{"customer_id": "A2041", "num_days": 7}'),
    ("Cut-off JSON never runs", "cancel_order", '{"order_id": "O-10'),
    ("A tool needs its scope", "sales_report", "{}"),
    ("A refund waits for a person", "refund_order", '{"order_id": "O-1001", "amount": 399, "reason": "按键失灵"}'),
]


def show_routing(reach: Reach) -> None:
    for request in REQUESTS:
        route = reach.route(request)
        print(f"\n{request}")
        for match in route.candidates:
            if match.tool in route.tools:
                print(f"  {match.confidence:.2f}  {match.name}")
        print(f"  {route.tokens} tokens, {route.tokens_saved} saved")


def show_calls(reach: Reach) -> None:
    for title, name, arguments in CALLS:
        outcome = reach.call(name, arguments)
        print(
            f"\n{title}\n  {name} {arguments}\n  {outcome.status}: {outcome.text}".replace("\n- ", "\n  - ").replace(
                "\nFix", "\n  Fix"
            )
        )
        if outcome.status == "needs_approval":
            approved = reach.approve(outcome.id, by="demo")
            print(f"  after approve, {approved.status}: {approved.text}")


if __name__ == "__main__":
    with Reach(tools=[Path(__file__).with_name("tools.py")]) as reach:
        show_routing(reach)
        show_calls(reach)
