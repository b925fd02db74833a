"""Makes a tool of each operation in an OpenAPI document."""

import hashlib
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from httpx2 import URL

from agent_reach.background import BackgroundLoop
from agent_reach.catalog.fingerprint import StatedDefinition
from agent_reach.catalog.normaliser import log_repairs
from agent_reach.catalog.options import ToolOptions
from agent_reach.catalog.registry import BUILT_IN_NAMES, qualified_name, source_name
from agent_reach.catalog.remote import RemoteHandler
from agent_reach.catalog.risk import infer_risk
from agent_reach.catalog.schema import Schema
from agent_reach.catalog.tool import Tool
from agent_reach.errors import ConfigError, DefinitionError
from agent_reach.sources.openapi.auth import Credentials, Redactor, check_headers, has_control_character, is_header_name
from agent_reach.sources.openapi.calling import ApiContext, OperationCaller
from agent_reach.sources.openapi.client import HttpClient
from agent_reach.sources.openapi.digests import FirstVersionTranslator, OperationDigests
from agent_reach.sources.openapi.document import METHODS, Document, Operation, field, pointer_tokens, prose
from agent_reach.sources.openapi.fetching import fetch
from agent_reach.sources.openapi.inputs import InputReader, IsReserved
from agent_reach.sources.openapi.media import best_of, is_json
from agent_reach.sources.openapi.options import DEFAULT_MAX_RESPONSE_BYTES, ApiOptions, check_api_options
from agent_reach.sources.openapi.paths import PathTemplate
from agent_reach.sources.openapi.requests import RequestBuilder
from agent_reach.sources.openapi.schemas import SchemaTranslator
from agent_reach.sources.openapi.servers import Servers, origin_of, parse_url
from agent_reach.sources.openapi.swagger import convert_operation, convert_root
from agent_reach.text import split_words

log = logging.getLogger("agent_reach.sources")

_METHOD_OVERRIDE = "_method"
_LONGEST_NAME = 160
# In some documents every schema leads to every other, so a whole copy for each operation would take minutes.
_OUTLINE_DEPTH = 5


class OpenApiSource:
    """The tools of one OpenAPI document, and the HTTP client that they share.

    `document` is None if `location` is a URL to fetch it from. Raises `DefinitionError` or `ConfigError`.
    """

    def __init__(
        self, location: Path | str, document: Mapping[str, Any] | None, options: ApiOptions, loop: BackgroundLoop
    ) -> None:
        check_api_options(options)
        check_headers(headers := options.get("headers", {}))
        source = source_name(options["name"]) if "name" in options else ""
        redactor = Redactor()
        parsed, servers = _load_document(location, document, options, redactor, loop)
        credentials = Credentials(parsed, options.get("credentials", {}), headers, redactor)
        self._client = HttpClient(loop, redactor, options.get("max_response_bytes", DEFAULT_MAX_RESPONSE_BYTES))
        api = ApiContext(servers.api_url, self._client, credentials, redactor)
        self.tools = _ToolBuilder(parsed, servers, api, source).build()

    def close(self) -> None:
        """Close the connections. This blocks, so it must not be called on the background loop."""
        self._client.close()


class _ToolBuilder:
    """Builds the tools of a document. They keep no reference to the document, so it can be freed afterwards."""

    def __init__(self, document: Document, servers: Servers, api: ApiContext, source: str) -> None:
        self._document = document
        self._servers = servers
        self._api = api
        self._source = source
        self._schemas = SchemaTranslator(document)
        self._inputs = InputReader(document, self._schemas)
        self._first_inputs = InputReader(document, FirstVersionTranslator(document))
        self._outputs = _OutputSchemas(document)
        self._digests = OperationDigests(document)
        self._templates: dict[str, list[PathTemplate]] = defaultdict(list)
        self._left_out: list[str] = []

    def build(self) -> list[Tool]:
        """Return a tool for each usable operation, and log the others. Raises `DefinitionError` if none is usable."""
        operations = list(self._document.operations(self._leave_out))
        tools = []
        if not any("security" in node for node in (self._document.root, *(each.node for each in operations))):
            self._api.credentials.use_everywhere()
        for operation, name in zip(operations, names_of(operations, self._source), strict=True):
            try:
                tools.append(self._build_tool(operation, name))
            except DefinitionError as error:
                self._leave_out(operation.label, error)
            except UnicodeError:
                self._leave_out(operation.label, DefinitionError("it holds text that is not valid Unicode."))
        if not tools:
            raise DefinitionError(" ".join(["it has no operation that can be used.", *self._left_out[:3]]))
        for report in self._left_out:
            log.warning("%s", report)
        info = self._document.root.get("info")
        title = self._source or (prose(info, "title") if isinstance(info, dict) else "")
        log_repairs(f"The API {title!r}" if title else "An API", (each for tool in tools for each in tool.repairs))
        return tools

    def _leave_out(self, what: str, reason: DefinitionError) -> None:
        self._left_out.append(f"{what} is left out: {reason}")

    def _build_tool(self, written: Operation, name: str) -> Tool:
        operation = convert_operation(written, self._document) if self._document.is_swagger else written
        server = self._servers.url_for(operation)
        credentials = self._api.credentials
        other_paths = self._templates[operation.method]
        other_paths.append(template := PathTemplate(operation.path))
        template.check()
        _check_method(operation.method)
        is_reserved = self._reserved_check(server, template)
        self._schemas.repairs.clear()
        inputs, schema = self._inputs.read(operation, is_reserved)
        accept, output_schema = self._response(operation)
        builder = RequestBuilder(operation.method, template, other_paths, inputs, accept, is_reserved)
        choices = credentials.choices_for(operation)
        endpoint = OperationCaller(self._api, server, builder, choices, only_reads=operation.only_reads)
        place = f"{operation.label} at {server}"
        handler = RemoteHandler(
            endpoint.send, source=self._source, place=place, path=operation.path, output_schema=output_schema
        )
        if not (accept.startswith("*/*") or is_json(accept.partition(",")[0])):
            handler.value_schema = partial(dict, type="string")  # only JSON is parsed
        tool = Tool(name, description_of(operation), schema, handler, **options_of(operation))
        tool.repairs += tuple(dict.fromkeys(self._schemas.repairs))
        first_schema = self._first_schema(operation, is_reserved) if tool.repairs else None
        tool.stated = StatedDefinition("", partial(str, self._digests.of(written)), None, first_schema)
        return tool

    def _first_schema(self, operation: Operation, is_reserved: IsReserved) -> Schema | None:
        """Return the schema that version 1 of the fingerprint hashed, or None if it was too loose to give a tool."""
        try:
            return None if self._document.is_swagger else self._first_inputs.read(operation, is_reserved)[1]
        except (DefinitionError, TypeError, AttributeError):
            return None

    def _reserved_check(self, server: URL | None, template: PathTemplate) -> IsReserved:
        """Return a test for the parameters that the model may not set.

        Besides credentials, these are the query parameters that the server's URL or the path has fixed.
        """
        queries = [template.query, server.query.decode() if server else ""]
        fixed = {_METHOD_OVERRIDE, *(name for query in queries for name, _ in parse_qsl(query))}
        credentials = self._api.credentials
        return lambda place, name: (place == "query" and name in fixed) or credentials.is_reserved(place, name)

    def _response(self, operation: Operation) -> tuple[str, Schema | None]:
        """Return the `Accept` header and the schema of a successful response. An invalid response is ignored."""
        with suppress(DefinitionError):
            for status, response in field(operation.node, "responses", dict).items():
                if str(status).startswith("2") and (types := field(self._document.resolve(response), "content", dict)):
                    media = types[best := best_of(types)]
                    schema = self._outputs.outline(media.get("schema")) if isinstance(media, dict) else None
                    best = str(best).strip()
                    accept = "*/*" if "*" in best or has_control_character(best) else f"{best}, */*;q=0.5"
                    return accept, schema or None
        return "application/json, */*;q=0.5", None


class _OutputSchemas:
    """Outlines the response schemas of one document. A part that cannot be read allows any value."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._cache: dict[tuple[str, int], Schema] = {}

    def outline(self, node: object, depth: int = _OUTLINE_DEPTH) -> Schema:
        """Return the names and types of a schema's fields, to a fixed depth and without references.

        Of the constraints, only `required` and an `enum` of strings stay. A named schema keeps its name as the `title`.
        """
        if not isinstance(node, Mapping) or depth < 0:
            return {}
        if not isinstance(reference := node.get("$ref"), str):
            return self._outline_inline(node, depth)
        if (reference, depth) not in self._cache:
            self._cache[reference, depth] = {}
            with suppress(DefinitionError):
                outline = self._outline_inline(self._document.resolve({"$ref": reference}), depth)
                self._cache[reference, depth] = {"title": pointer_tokens(reference)[-1]} | outline
        return self._cache[reference, depth]

    def _outline_inline(self, node: Mapping[str, object], depth: int) -> Schema:
        outline: Schema = {}
        if isinstance(kind := node.get("type"), str | list):
            outline["type"] = [kind, "null"] if isinstance(kind, str) and node.get("nullable") is True else kind
        if isinstance(fields := node.get("properties"), Mapping):
            outline["properties"] = {str(name): self.outline(child, depth - 1) for name, child in fields.items()}
        for keyword in ("required", "enum"):
            if isinstance(words := node.get(keyword), list) and all(isinstance(word, str) for word in words):
                outline[keyword] = words
        if "items" in node:
            outline["items"] = self.outline(node["items"], depth - 1)
        for keyword, output_keyword in (("allOf", "allOf"), ("anyOf", "anyOf"), ("oneOf", "anyOf")):
            if isinstance(members := node.get(keyword), list) and members:
                outline[output_keyword] = [self.outline(member, depth - 1) for member in members]
        return outline


def names_of(operations: Sequence[Operation], source: str) -> list[str]:
    """Return a distinct tool name for each operation.

    Operations that would share a name all get a longer one, so that no name depends on the document's order.
    """
    names = list(map(_base_name, operations))
    if not source:
        names = [f"api_{name}" if name in BUILT_IN_NAMES else name for name in names]
    names = _disambiguate(names, operations, lambda operation: _from_route(operation)[:60])
    names = _disambiguate(names, operations, _digest)
    return [qualified_name(source, name) if source else name for name in names]


def description_of(operation: Operation) -> str:
    """Return a tool's description: the operation's summary and description, or else those of its path."""
    summary, details = (prose(operation.node, key) for key in ("summary", "description"))
    if not (summary or details):
        summary, details = (prose(operation.path_item, key) for key in ("summary", "description"))
    # A generated summary only repeats the name, and would become the tool's one-line summary.
    if details and (details.startswith(summary) or _words(summary) == _words(_base_name(operation))):
        summary = ""
    notice = "Deprecated." if operation.node.get("deprecated") is True else ""
    return "\n\n".join(filter(None, [summary, notice, details] if summary else [details or operation.label, notice]))


def options_of(operation: Operation) -> ToolOptions:
    """Return the risk and other options that an operation implies.

    The method sets the risk. POST and the methods that an API adds may be any kind of action, so the name may raise it.
    """
    options: ToolOptions = {"risk": "low" if operation.only_reads else "medium"}
    is_any_action = not operation.only_reads and operation.method not in ("PUT", "PATCH")
    if operation.method == "DELETE" or (is_any_action and infer_risk(_base_name(operation)).risk == "high"):
        options["risk"] = "high"
    if operation.method in ("PUT", "DELETE"):
        options["idempotent"] = True
    if operation.node.get("deprecated") is True:
        options["priority"] = "low"
    return options


def _load_document(
    location: Path | str, root: object, options: ApiOptions, redactor: Redactor, loop: BackgroundLoop
) -> tuple[Document, Servers]:
    url = parse_url(redactor.fill(location), "A document's address") if isinstance(location, str) else None
    base_url = parse_url(redactor.fill(options["base_url"]), "An API's base_url") if "base_url" in options else None
    if url:
        is_own_origin = base_url is None or origin_of(base_url) == origin_of(url)
        root, url = fetch(url, options.get("headers", {}) if is_own_origin else {}, redactor, loop)
    if (document := Document(root)).is_swagger:
        document = Document(convert_root(document.root))
    servers = Servers(document, url, base_url)
    # A fetched document can change at any time, so it may not choose who is given the credentials.
    is_elsewhere = url and servers.api_url and not base_url and origin_of(servers.api_url) != origin_of(url)
    if is_elsewhere and (options.get("credentials") or options.get("headers")):
        raise ConfigError(
            f"The document names a server on another host, {servers.api_url}. "
            "If your credentials and headers are meant for it, give it as base_url."
        )
    return document, servers


def _check_method(method: str) -> None:
    if method in ("TRACE", "TRACK"):
        raise DefinitionError(f"{method} only echoes the request, with its credentials.")
    if method == "CONNECT" or not is_header_name(method):  # methods and header names have the same grammar
        raise DefinitionError("its method is not one that a request to an API can have.")


def _base_name(operation: Operation) -> str:
    operation_id = prose(operation.node, "operationId")
    # FastAPI appends the path and the method to the name of the function.
    route = re.sub(r"\W", "_", operation.path)
    stem, _, method = operation_id.rpartition("_")
    if method in METHODS and stem.endswith(route):
        operation_id = stem.removesuffix(route)
    is_plain = re.fullmatch(r"[\w-]+", operation_id) and "__" not in operation_id
    return (operation_id if is_plain else _snake_case(operation_id) or _from_route(operation))[:_LONGEST_NAME]


def _from_route(operation: Operation) -> str:
    return _snake_case(f"{operation.method.lower()}/{operation.path.replace('{', '/by_')}")


def _digest(operation: Operation) -> str:
    return hashlib.sha256(operation.label.encode(errors="replace")).hexdigest()[:8]


def _disambiguate(names: list[str], operations: Sequence[Operation], suffix: Callable[[Operation], str]) -> list[str]:
    counts = Counter(names)
    return [
        name if counts[name] == 1 or name == suffix(operation) else f"{name}_{suffix(operation)}"
        for name, operation in zip(names, operations, strict=True)
    ]


def _snake_case(text: str) -> str:
    return re.sub(r"[\W_]+", "_", text).strip("_")


def _words(text: str) -> list[str]:
    return [word.lower() for word in split_words(text)]
