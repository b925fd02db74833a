"""Makes a tool's schema stand alone, with what it refers to written in place or under `$defs`."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

from agent_reach.catalog.schema import MAX_DEPTH, MAX_UNION_STEPS, Schema, rewrite, subschemas
from agent_reach.errors import DefinitionError
from agent_reach.sources.openapi.dialect import ANNOTATIONS, translated
from agent_reach.sources.openapi.document import Document, steps_of

MAX_SUBSCHEMAS = 2000

_MAX_INLINED_DEPTH = 5


class Schemas:
    """The schemas of one document, each translated once. Raises `DefinitionError`."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._targets: dict[str, Schema] = {}
        self._checked: set[str] = set()

    def read(self, written: object) -> Schema:
        return translated(written, self._document)

    def target(self, reference: str) -> Schema:
        if reference not in self._targets:
            self._targets[reference] = self.read(self._document.at(reference))
        return self._targets[reference]

    def standalone(self, schema: Schema) -> Schema:
        targets = self._nearest_targets(schema)
        for reference in targets.keys() - self._checked:
            self._check_unions(reference)
            self._checked.add(reference)
        return _Bundle(schema, targets).whole()

    def _nearest_targets(self, schema: Schema) -> dict[str, Schema]:
        """In some documents every schema leads to every other, so only the nearest are taken."""
        targets: dict[str, Schema] = {}
        waiting, size = deque(_references(schema)), 0
        while waiting and size < MAX_SUBSCHEMAS:
            if (reference := waiting.popleft()) not in targets:
                targets[reference] = target = self.target(reference)
                size += sum(1 for _ in subschemas(target))
                waiting += _references(target)
        return targets

    def _check_unions(self, reference: str) -> None:
        """On unions of shared unions, the validator takes exponential time to say what is wrong with a value."""
        waiting: list[tuple[Any, frozenset[str]]] = [({"$ref": reference}, frozenset())]
        for _ in range(MAX_UNION_STEPS):
            schema, followed = waiting.pop()
            if isinstance(schema, dict):
                waiting += [(part, followed) for keyword in ("allOf", "anyOf") for part in schema.get(keyword, ())]
                if "$ref" in schema and schema["$ref"] not in followed:
                    waiting.append((self.target(schema["$ref"]), followed | {schema["$ref"]}))
            if not waiting:
                return
            if len(followed) > MAX_DEPTH:
                break
        raise DefinitionError(f"the unions and references of {reference} are too many to check a call against.")


class _Bundle:
    """A target is written in place only if it is used once or has no parts, so nothing grows by being shared."""

    def __init__(self, root: Schema, targets: dict[str, Schema]) -> None:
        self._root = root
        self._targets = targets
        self._uses = Counter(reference for schema in (root, *targets.values()) for reference in _references(schema))
        self._names: dict[str, str] = {}
        self._unwritten: deque[str] = deque()

    def whole(self) -> Schema:
        root, definitions = self._written(self._root, 0), {}
        while self._unwritten:
            reference = self._unwritten.popleft()
            definitions[self._names[reference]] = self._written(self._targets[reference], 0)
        return root | ({"$defs": definitions} if definitions else {})

    def _written(self, schema: Schema, depth: int) -> Schema:
        written: Schema = rewrite(schema, lambda inner: self._settled(inner, depth))
        return written

    def _settled(self, schema: Schema, depth: int) -> Schema:
        reference = schema.pop("$ref", None)
        if (target := self._targets.get(reference)) is None:
            return schema
        is_simple = "$ref" not in target and len(str(target.get("enum"))) <= 200 and len(list(subschemas(target))) == 1
        fits_here = schema.keys() <= ANNOTATIONS and depth < _MAX_INLINED_DEPTH
        if fits_here and (is_simple or self._uses[reference] == 1):
            return self._written(target, depth + 1) | schema
        return {"$ref": f"#/$defs/{self._name_of(reference)}"} | schema

    def _name_of(self, reference: str) -> str:
        if reference not in self._names:
            name = re.sub(r"[^A-Za-z0-9_.-]+", "_", steps_of(reference)[-1])
            while not name or name in self._names.values():
                name += f"_{len(self._names)}"
            self._names[reference] = name
            self._unwritten.append(reference)
        return self._names[reference]


def _references(schema: Schema) -> Iterator[str]:
    return (inner["$ref"] for inner in subschemas(schema) if "$ref" in inner)
