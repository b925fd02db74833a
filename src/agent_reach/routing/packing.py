"""Fits tools into a budget: as many as can be shown at all, and then as many as can be shown in full."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from agent_reach.catalog.tokens import TokenCounter, compact_json
from agent_reach.catalog.tool import Tool
from agent_reach.catalog.wire import Definition, brief_definition, full_definition
from agent_reach.routing.budget import Budget

MAX_TOOLS = 128  # OpenAI refuses more


class Form(NamedTuple):
    definition: Definition
    tokens: int


class Packer:
    def __init__(self, count: TokenCounter) -> None:
        self._count = count
        self._forms: WeakKeyDictionary[Tool, list[Form]] = WeakKeyDictionary()

    def forms(self, tool: Tool) -> list[Form]:
        """In full, in one line, and in one line without its optional parameters."""
        if (forms := self._forms.get(tool)) is None:
            forms = []
            briefs = brief_definition(tool), brief_definition(tool, required_only=True)
            for definition in (full_definition(tool), *briefs):
                tokens = self._count(compact_json(definition)) + 1
                forms.append(Form(definition, tokens) if not forms or tokens < forms[-1].tokens else forms[-1])
            self._forms[tool] = forms
        return forms

    def pack(
        self, core: Sequence[Tool], built_ins: Sequence[Tool], routed: Iterable[Tool], budget: Budget
    ) -> dict[Tool, Form]:
        """`routed` is in order of merit. Core tools are shown whatever they cost."""
        packed = {tool: self.forms(tool)[-1] for tool in core}
        others = iter(routed)
        best = [tool for tool in [next(others, None)] if tool is not None]
        for tool in best:
            self._grow(packed, tool, self.forms(tool)[-1:], budget.ceiling)
        for tool in built_ins:
            self._grow(packed, tool, self.forms(tool), budget.ceiling)
        for tool in others:
            if len(packed) >= MAX_TOOLS or not self._grow(packed, tool, self.forms(tool)[-1:], budget.allowance):
                break
        for fullest in (1, 0):  # every tool gets its optional parameters back before any gets its prose
            for tool in list(packed):
                limit = budget.ceiling if tool in best or tool.priority == "core" else budget.allowance
                self._grow(packed, tool, self.forms(tool)[fullest:], limit)
        return packed

    @staticmethod
    def _grow(packed: dict[Tool, Form], tool: Tool, forms: list[Form], limit: int) -> bool:
        """Give `tool` the first of `forms` that keeps the total within `limit`, unless it has a fuller one."""
        own = packed[tool].tokens if tool in packed else 0
        room = limit - sum(form.tokens for form in packed.values()) + own
        fitting = next((form for form in forms if own <= form.tokens <= room), None)
        if fitting is not None:
            packed[tool] = fitting
        return fitting is not None
