"""Sends 300 coupons from a program, in processes that are killed one after another. Run it as a module.

Each process is a fork of this one, which saves the time of importing. It works like an application and its operator: it
starts the work or goes on with it, approves what waits, and looks up what is unknown. The coupons go to a file.
"""

import json
import os
import signal
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import sqlalchemy

import agent_reach.agent.plans.runner  # noqa: F401 - so that no fork has to import it
from agent_reach import Agent, ReachConfig, Tool
from tests.helpers import sql

CUSTOMERS = 300
CODE = {
    "loop": """
customers = await call_tool("list_customers")
for customer in customers:
    percent = await call_tool("get_discount", {"customer": customer})
    await call_tool("send_coupon", {"customer": customer, "text": f"{campaign} {percent}"})
len(customers)
""",
    "batch": """
customers = await call_tool("list_customers")
percents = await asyncio.gather(*[call_tool("get_discount", {"customer": each}) for each in customers])
coupons = [{"customer": each, "text": f"{campaign} {percent}"} for each, percent in zip(customers, percents)]
len(await asyncio.gather(*[call_tool("send_coupon", each) for each in coupons]))
""",
}

# A process is killed when it has come to a point so many times, and has then begun so many more SQL statements.
_WHILE_SENDING = [
    *[("send", 15, 0), ("sent", 15, 0), ("sent", 25, 1), ("sent", 25, 2), ("sent", 25, 4), ("sent", 25, 6)],
    *[("sent", 25, 9), ("sent", 25, 12), ("send", 1, 0), ("sent", 1, 0), ("sent", 60, 3)],
]
KILLS = {
    "loop": [
        *[("list", 1, 0), ("list", 1, 1), ("read", 1, 0), ("check", 1, 4), ("review", 1, 0), ("review", 1, 4)],
        *[("review", 1, 9), ("read", 10, 0), ("read", 10, 2), *_WHILE_SENDING],
    ],
    "batch": [
        *[("list", 1, 0), ("read", 100, 0), ("read", 100, 2), ("check", 1, 2), ("check", 100, 0), ("check", 100, 7)],
        *[("review", 150, 0), ("review", CUSTOMERS, 4), ("review", CUSTOMERS, 9), *_WHILE_SENDING],
    ],
}


def append(name, line):
    with Path(name).open("a") as file:
        file.write(f"{line}\n")


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


class Process:
    def __init__(self, state, where, shape, kill):
        self.where, self.shape, self.kill = where, shape, kill
        self.seen, self.statements_left, self.is_reviewing = Counter(), None, False
        sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", self.before_statement)
        properties = {"properties": {"customer": {}, "text": {}}}
        tools = [
            Tool("get_campaign", handler=lambda: "spring", risk="low"),
            Tool("list_customers", handler=self.list_customers, risk="low"),
            Tool("get_discount", "", properties, self.get_discount, risk="low"),
            Tool("send_coupon", "", properties, self.send_coupon, risk="high", check=self.check),
            Tool("report", "", properties, lambda text: append("reports", text), risk="medium"),
        ]
        self.agent = Agent(ReachConfig(state=state, encoder="keywords", code_mode=where == "alone"), tools)

    def come_to(self, point):
        self.seen[point] += 1
        if self.kill and (point, self.seen[point]) == self.kill[:2]:
            self.statements_left = self.kill[2] + 1
            self.before_statement()

    def before_statement(self, *_):
        if self.statements_left is not None:
            self.statements_left -= 1
            if self.statements_left <= 0:
                os.kill(os.getpid(), signal.SIGKILL)

    def list_customers(self):
        """Each time, these are other customers."""
        append("lists", first := 1000 * len(lines("lists")))
        self.come_to("list")
        return list(range(first, first + CUSTOMERS))

    def get_discount(self, customer):
        self.come_to("read")
        return customer % 7

    def check(self, arguments, context):
        self.come_to("review" if self.is_reviewing else "check")

    def send_coupon(self, customer, text):
        self.come_to("send")
        append("coupons", f"{customer} {text}")
        self.come_to("sent")

    def go_on(self):
        if self.where == "alone":
            code = f'campaign = "spring"{CODE[self.shape]}'
            return self.agent.reach.call("run_code", {"code": code}, conversation="coupons")
        program = {"code": CODE[self.shape], "save_as": "count"}
        report = {"tool": "report", "arguments": {"text": "{{count}}"}}
        return self.agent.run([{"tool": "get_campaign", "save_as": "campaign"}, program, report])

    def work(self):
        reach = self.agent.reach
        while (outcome := self.go_on()).status != "ok":
            assert outcome.status in ("needs_approval", "unknown", "started"), outcome.text
            for waiting in reach.pending():
                if waiting.status == "unknown":
                    happened = "{customer} {text}".format(**waiting.arguments) in lines("coupons")
                    append("findings", happened)
                    reach.resolve(waiting.id, happened=happened)
                    continue
                self.is_reviewing = True
                decided = reach.approve(waiting.id, always=self.shape == "loop" and len(lines("coupons")) >= 2)
                self.is_reviewing = False
                if decided.status == "ok" and self.where == "alone":
                    return decided.text
            time.sleep(0.01)
        return outcome.text


def exit_code_of_process(*arguments):
    if (pid := os.fork()) == 0:
        signal.alarm(100)
        try:
            append("results", Process(*arguments).work().partition("\n")[0])
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main(state, where, shape):
    """Print how each process ended, and how the work then stood."""
    for kill in [*KILLS[shape], None]:
        exit_code = exit_code_of_process(state, where, shape, kill)
        waiting = "SELECT decided_at FROM reach_calls WHERE status = 'needs_approval' AND program != id"
        decisions = [decided_at is not None for (decided_at,) in sql(state, waiting)]
        stood = {
            "exit_code": exit_code,
            "programs": [status for (status,) in sql(state, "SELECT status FROM reach_calls WHERE program = id")],
            "undecided": decisions.count(False),
            "approved": decisions.count(True),
            "lists": len(lines("lists")),
            "sent": len(lines("coupons")),
        }
        print(json.dumps(stood), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
