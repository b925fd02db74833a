"""The texts by which a tool is found."""

from typing import NamedTuple

from agent_reach.catalog.encoding import encodable
from agent_reach.catalog.schema import subschemas
from agent_reach.catalog.tool import Tool
from agent_reach.catalog.words import split_words

MAX_EXAMPLES = 16


class Texts(NamedTuple):
    """Each of the `views` says by itself what the tool is for. The first is its name and description."""

    name: str
    views: tuple[str, ...]
    parameters: str
    everything: str


def texts_of(tool: Tool) -> Texts:
    name = " ".join(split_words(tool.name))
    others = [tool.when_to_use, ", ".join(tool.keywords), *tool.examples[:MAX_EXAMPLES]]
    views = tuple(encodable(view) for view in [f"{name}: {tool.description}", *others] if view)
    properties = tool.parameters.get("properties", {})
    described = [f"{' '.join(split_words(key))}: {_description(held)}" for key, held in properties.items()]
    details = [
        str(detail)
        for schema in subschemas(tool.parameters)
        for detail in (*schema.get("properties", ()), _description(schema), *schema.get("enum", ()))
    ]
    everything = " ".join([*views, *tool.examples[MAX_EXAMPLES:], *details])
    return Texts(name, views, encodable("; ".join(described)) or views[0], everything)


def _description(schema: object) -> str:
    return str(schema.get("description", "")) if isinstance(schema, dict) else ""
