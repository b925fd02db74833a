"""Names the tools of a server or an API, so that no two sources can claim one name."""

import re

from agent_reach.errors import DefinitionError


def source_name(written: str) -> str:
    """It has no `__` and does not end in `_`, so the first `__` of a tool's name can only be the joint."""
    if not (name := tidied(written)):
        raise DefinitionError(f"{written!r} cannot be a name: it has no letter or digit.")
    return name


def tidied(written: str) -> str:
    return re.sub(r"(?:[^\w-]|_)+", "_", written).strip("_")


def joined(source: str, tool: str) -> str:
    return f"{source}__{tool}"
