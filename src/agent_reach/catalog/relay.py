"""`call_tool` only carries another call, which is guarded as if it had been made directly."""

from typing import Any

from agent_reach.catalog.parsing import Unreadable, parse_arguments

_MAX_WRAPPINGS = 3


def unwrapped(name: str, arguments: Any) -> tuple[str, Any]:
    """The call that is meant. One that cannot be read is left as it is, for the guard to explain."""
    for _ in range(_MAX_WRAPPINGS):
        if name not in ("call_tool", "functions.call_tool"):
            break
        try:
            given = parse_arguments(arguments)
        except Unreadable:
            break
        if not isinstance(target := given.pop("name", None), str):
            break
        inner = given.pop("arguments", None)
        if given and inner not in (None, {}):
            break
        name, arguments = target, given or inner  # models also put the arguments beside the name
    return name, arguments
