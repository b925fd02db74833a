"""The definitions that one caller may be shown, for a list of tools that outlives a single route."""

from collections.abc import Mapping
from dataclasses import dataclass

from agent_reach.catalog.tool import Tool
from agent_reach.routing.packing import Form, Packer
from agent_reach.routing.shelf import View


@dataclass(frozen=True)
class Definitions:
    view: View
    packer: Packer
    built_ins: Mapping[str, Tool]

    def forms(self, name: str) -> list[Form]:
        """Fullest first. There are none if the tool is gone, or no longer permitted."""
        tool = self._tool(name)
        return self.packer.forms(tool) if tool else []

    def is_routed(self, name: str) -> bool:
        tool = self._tool(name)
        return tool is not None and name not in self.built_ins and tool.priority != "core"

    def everything(self) -> list[Form]:
        helpers = ["read_result"] * bool(len(self.view)) + ["get_task"] * self.view.shelf.has_jobs
        return [self.packer.forms(tool)[0] for tool in [*self.view, *(self.built_ins[name] for name in helpers)]]

    def _tool(self, name: str) -> Tool | None:
        return self.built_ins.get(name) or next(iter(self.view.called([name])), None)
