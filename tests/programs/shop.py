"""A shop whose tools count their calls, for programs to use."""

import asyncio

from agent_reach import Context, ReachToolError

LOOP = """
customers = await call_tool("list_customers")
for customer in customers:
    await call_tool("{tool}", {{"customer": customer["id"]}})
len(customers)
"""
BATCH = """
customers = await call_tool("list_customers")
sent = await asyncio.gather(*[call_tool("{tool}", {{"customer": each["id"]}}) for each in customers])
len(sent)
"""


class Shop:
    def __init__(self, customers=3):
        self.customers = customers
        self.reads = 0
        self.sent = []
        self.refunded = []

    def tools(self, reach, **refund_options):
        def list_customers() -> list[dict[str, int]]:
            """List the customers."""
            self.reads += 1
            return [{"id": number} for number in range(1, self.customers + 1)]

        def send_coupon(customer: int) -> str:
            """Send a coupon."""
            if customer < 0:
                raise ReachToolError("There is no such customer.")
            self.sent.append(customer)
            return f"coupon {customer}"

        def refund(customer: int, context: Context) -> str:
            """Refund an order."""
            self.refunded.append(customer)
            return f"refunded {customer} for {context.user}"

        reach.add(list_customers, risk="low")
        reach.add(send_coupon, risk="medium")
        reach.add(refund, **{"risk": "high"} | refund_options)
        return reach


def run(reach, code, **options):
    return reach.call("run_code", {"code": code}, **options)


def interrupt(reach, **options):
    """Cancel a program after its first coupon, and return its code."""
    code = LOOP.format(tool="send_coupon").replace("})\n", '})\n    await call_tool("get_time")\n')

    async def cancel():
        async def get_time() -> int:
            if not running.cancelling() and not running.done():
                running.cancel()
                await asyncio.sleep(5)
            return 0

        reach.add(get_time, risk="low")
        running = asyncio.create_task(reach.acall("run_code", {"code": code}, **options))
        await asyncio.wait([running])

    asyncio.run(cancel())
    return code
