"""Describes what an operation returns: the names and types of its fields, to a fixed depth."""

from collections.abc import Mapping
from contextlib import suppress

from agent_reach.catalog.schema import Schema
from agent_reach.errors import DefinitionError
from agent_reach.sources.openapi.document import Document, steps_of

# In some documents every schema leads to every other, so a whole copy for each operation would take minutes.
_DEPTH = 5


class OutputSchemas:
    """Outlines the response schemas of one document. A part that cannot be read allows any value."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._shared: dict[tuple[str, int], Schema] = {}

    def outline(self, node: object, depth: int = _DEPTH) -> Schema:
        """A JSON Schema without references or constraints. A named schema keeps its name as the `title`."""
        if not isinstance(node, Mapping) or depth < 0:
            return {}
        if not isinstance(reference := node.get("$ref"), str):
            return self._parts(node, depth)
        if (reference, depth) not in self._shared:
            self._shared[reference, depth] = {}
            with suppress(DefinitionError):
                parts = self._parts(self._document.resolved({"$ref": reference}), depth)
                self._shared[reference, depth] = {"title": steps_of(reference)[-1]} | parts
        return self._shared[reference, depth]

    def _parts(self, node: Mapping[str, object], depth: int) -> Schema:
        outline: Schema = {}
        if isinstance(kind := node.get("type"), str | list):
            outline["type"] = [kind, "null"] if isinstance(kind, str) and node.get("nullable") is True else kind
        if isinstance(fields := node.get("properties"), Mapping):
            outline["properties"] = {str(name): self.outline(held, depth - 1) for name, held in fields.items()}
        if "items" in node:
            outline["items"] = self.outline(node["items"], depth - 1)
        for theirs, ours in (("allOf", "allOf"), ("anyOf", "anyOf"), ("oneOf", "anyOf")):
            if isinstance(members := node.get(theirs), list) and members:
                outline[ours] = [self.outline(member, depth - 1) for member in members]
        return outline
