"""Who may use a tool. Routing and the guard ask the same question here."""

import inspect
import logging
from collections.abc import Callable, Iterable

from agent_reach.catalog.context import Context
from agent_reach.catalog.tool import Tool

log = logging.getLogger("agent_reach.guard")


def permits(tool: Tool, context: Context) -> bool:
    """The caller holds every scope of the tool, and its rule agrees. A broken rule refuses."""
    if not tool.scopes.issubset(context.scopes):
        return False
    if tool.available_when is None:
        return True
    try:
        answer: object = tool.available_when(context)
        if inspect.iscoroutine(answer):  # it would count as true
            answer.close()
            raise TypeError("available_when must not be async")
    except Exception:
        log.exception("available_when of %s failed, so the tool is unavailable", tool.name)
        return False
    return bool(answer)


def preferred(versions: Iterable[Tool], context: Context, is_down: Callable[[Tool], bool]) -> Tool | None:
    """The newest version that the caller may use, passing over those that are down if another is up."""
    permitted = [tool for tool in versions if permits(tool, context)]
    return min(permitted, key=is_down, default=None)
