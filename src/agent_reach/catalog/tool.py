"""Defines `Tool`: what the model is told about a tool, how it may be used, and where its code is."""

import hashlib
import inspect
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Unpack

from agent_reach.catalog.effects import guess_risk, stated_effect
from agent_reach.catalog.fingerprint import StatedDefinition, fingerprint_of
from agent_reach.catalog.handler import Handler
from agent_reach.catalog.normaliser import Repair, as_type, log_repairs, normalise
from agent_reach.catalog.options import CHECKS, CallCheck, CallPredicate, Priority, ToolOptions, check_options
from agent_reach.catalog.risk import Risk, infer_risk
from agent_reach.catalog.schema import MAX_DEPTH, Schema, nests_deeper
from agent_reach.errors import DefinitionError
from agent_reach.types.context import Context

if TYPE_CHECKING:
    import jsonschema_rs

log = logging.getLogger("agent_reach.guard")

MAX_NAME_LENGTH = 256

_DEFAULT_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_LEGAL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_LEGAL_KEY = re.compile(r"[A-Za-z0-9_.-]{1,64}")


class Tool:
    """Something that a model can call: a name, a description, a schema for its arguments, and code.

    `register` and `Reach.add` build a tool from a function. Use this class to write the definition yourself. Do not
    assign to a tool's attributes, since the change may be ignored. Use `Reach.add_overrides` instead.

    Args:
        name: One line of at most 256 characters, with no `@`.
        description: What the tool does.
        parameters: The JSON Schema of an object, at most 64 levels deep. By default, the tool has no parameters. A
            loosely written schema is mended, with a warning.
        handler: A function that takes the arguments by keyword, or `"module:function"` to import on the first call.
        **options: Any of the attributes from `when_to_use` to `check`, and `risk` and `output_schema`.

    Raises:
        DefinitionError: The name, the description, the schema, the handler or an option cannot be used.
    """

    when_to_use: str = ""
    """Advice on when to call the tool. It is shown to the model and used in routing."""
    input_format: str = ""
    """An example of a call, which is shown to the model."""
    output_format: str = ""
    """An example of a result, which is shown to the model."""
    examples: tuple[str, ...] = ()
    """Requests for which routing should find the tool. They are not shown to the model."""
    keywords: tuple[str, ...] = ()
    """Words for which routing should find the tool. They are not shown to the model."""
    needs: tuple[str, ...] = ()
    """The names of the tools that usually must run first.

    If this option is left out, routing infers the prerequisites. They do not appear here.
    """
    version: str | None = None
    """The version, such as `"1.2"`. Several versions may share a name.

    A call uses the newest version that is permitted and is not down. Call `name@1.2` to choose one.
    """
    priority: Priority = "normal"
    """A `core` tool is always shown, whatever it costs. `low` tools are trimmed first to fit the token budget."""
    scopes: frozenset[str] = frozenset()
    """The scopes that a caller must have, all of them, to see or call the tool."""
    available_when: Callable[[Context], bool] | None = None
    """A function that takes the caller's `Context` and says whether the tool is available.

    It must be sync, and should be fast, since it runs for every route. If it raises, the tool is unavailable.
    """
    timeout: float | None = None
    """The timeout for each attempt, in seconds.

    None means the setting `default_timeout`, or `job_timeout` for a background job.
    """
    max_retries: int | None = None
    """The most attempts after the first. None means the setting `max_retries`."""
    retry_backoff: float | None = None
    """The factor that multiplies the wait after each retry. None means the setting `retry_backoff`."""
    rate_limit: str | None = None
    """The most calls in a period, such as `"10/min"`, `"3/10s"`, `"5/min per user"` or `"100/h per tenant"`.

    It counts the calls in one process, or in all processes that share a PostgreSQL state. Retries do not count. A call
    over the limit is refused and told how long to wait.
    """
    summarize: Callable[[Any], Any] | None = None
    """A function, sync or async, that turns the tool's result into what the model reads."""
    max_output_tokens: int | None = None
    """The size of one page of the result, in tokens. None means the setting `max_output_tokens`."""
    asynchronous: bool = False
    """Whether a call runs as a background job. This has nothing to do with whether the handler is `async`."""
    inline: bool = False
    """Whether the tool runs on the caller's thread, for objects that are bound to that thread.

    An inline tool has no timeout, and cannot also be `asynchronous`.
    """
    idempotent: bool = False
    """Whether repeating a call is safe. A tool with side effects is retried only if this is true."""
    needs_approval: bool | CallPredicate | None = None
    """Whether a person must approve a call. None means that they must if the risk is `high`.

    It may be a function `(arguments, context)`, sync or async, that decides for each call. The function gets the
    validated arguments as JSON data, with their defaults. If it raises or times out, the call needs approval.
    """
    check: CallCheck | None = None
    """A function `(arguments, context)`, sync or async, that refuses a call by raising `ReachToolError`.

    It runs before anyone is asked for approval, and again before an approved call runs, so it must change nothing. If
    it returns False, raises anything else or times out, the call is refused too.
    """

    def __init__(
        self,
        name: str,
        description: str = "",
        parameters: Mapping[str, Any] | None = None,
        handler: Callable[..., Any] | str | Handler | None = None,
        **options: Unpack[ToolOptions],
    ) -> None:
        self.name: str = _checked_name(name)
        """The tool's name. If providers would reject it, it is sent in a legal form. Calls may use either form."""
        if not isinstance(description, str):
            raise DefinitionError(f"Tool {name!r}: description must be text, not {description!r}.")
        self.description: str = description.strip()
        """What the tool does. It is shown to the model and used in routing."""
        self.handler = handler if handler is None or isinstance(handler, Handler) else Handler(handler)
        """The tool's code, in an internal wrapper. If it is None, the tool can be routed, but a call fails."""
        written = _written_parameters(name, parameters)
        is_derived = self.handler is not None and self.handler.schema_is_derived
        schema, repairs = (written, []) if is_derived else _normalised(written)
        self.parameters: Schema = _checked_parameters(name, schema)
        """The JSON Schema that the arguments of each call are checked against."""
        self.options: Mapping[str, Any] = check_options(name, options)
        """The options that were declared, by name. Defaults and inferred values are not included."""
        vars(self).update(self.options)
        self.usage = ""
        """The Returns and Examples of the function's docstring. The model reads them, and routing does not."""
        self.repairs = tuple(repairs)
        """What was mended in the schema or dropped from it, which `reach lint` reads."""
        first_schema = written if repairs or written != schema else None
        raw = first_schema or self.parameters
        self.stated = StatedDefinition(self.description, raw.copy, self.options.get("risk"), first_schema)
        """The definition as its source states it, from which `fingerprint` is taken."""
        log_repairs(f"The tool {self.name}", repairs)

    def __setattr__(self, name: str, value: object) -> None:
        if name in CHECKS and "options" in vars(self):
            log.warning("%s was assigned to the tool %s, and may be ignored. Use Reach.add_overrides.", name, self.name)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<Tool {self.key}>"

    @cached_property
    def key(self) -> str:
        """The name, with `@version` where the tool has one."""
        return self.name if self.version is None else f"{self.name}@{self.version}"

    @cached_property
    def risk(self) -> Risk:
        """`low` if the tool only reads, `medium` if it has side effects, and `high` if each call needs approval.

        If no risk is declared, it is inferred from the name. A description that shows a write raises `low` to `medium`.
        That is only a guess, so declare the risk of every tool.
        """
        return guess_risk(self.name, self.description)

    @cached_property
    def output_schema(self) -> Schema | None:
        """A JSON Schema of the result, for routing and for the types in code mode. Results are not checked.

        If none is declared, it comes from the return annotation, the MCP server or the OpenAPI document.
        """
        return self.handler.output_schema if self.handler else None

    @property
    def risk_inferred(self) -> bool:
        """Whether `risk` was guessed from the name and the description, because none was declared."""
        return "risk" not in self.options

    @property
    def has_side_effects(self) -> bool:
        """Whether the risk is `medium` or `high`."""
        return self.risk != "low"

    @property
    def is_repeatable(self) -> bool:
        """Whether a call can safely be made twice, because the tool only reads or is idempotent."""
        return self.idempotent or not self.has_side_effects

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The default values that `parameters` declares, by the parameter's name."""
        properties = self.parameters.get("properties", {})
        return {
            name: schema["default"]
            for name, schema in properties.items()
            if isinstance(schema, dict) and "default" in schema
        }

    def effective_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return valid arguments with their defaults, and with a `Decimal` wherever the function takes one.

        JSON may give such an amount as a number or as a string.
        """
        signature = self.handler.signature if self.handler and self.handler.schema_is_derived else None
        known = signature.parameters if signature else {}
        return {
            name: known[name].with_decimals(value) if name in known else value
            for name, value in (self.defaults | arguments).items()
        }

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what an approval relies on. If it changes, earlier approvals do not apply.

        It covers the name, version, description, parameters, declared risk and scopes, and where a remote tool's calls
        go. It is taken from the tool's source, so an upgrade of Agent-Reach does not change it.
        """
        return fingerprint_of(self, self.stated.risk)


def with_options(tool: Tool, options: Mapping[str, Any]) -> Tool:
    """Return a copy of `tool` with some options, or its name, description or handler, replaced."""
    merged = {"name": tool.name, "description": tool.description, "handler": tool.handler, **tool.options, **options}
    changed = Tool(parameters=tool.parameters, **merged)
    changed.usage = "" if "description" in options else tool.usage
    changed.repairs += tool.repairs
    restated = {field: getattr(changed.stated, field) for field in options.keys() & {"description", "risk"}}
    changed.stated = tool.stated._replace(**restated)
    return changed


def is_safe_to_retry(tool: Tool) -> bool:
    """Whether something says that a call may be run again unasked. A risk that is `low` by default does not."""
    if tool.idempotent or not tool.risk_inferred:
        return tool.is_repeatable
    if tool.max_retries:
        return infer_risk(tool.name).risk == "low"
    return stated_effect(tool.name, tool.description) == "reads"


def permits(tool: Tool, context: Context) -> bool:
    """Whether the caller has every scope of the tool, and `available_when` agrees. If that raises, the answer is no."""
    if not tool.scopes.issubset(context.scopes):
        return False
    if tool.available_when is None:
        return True
    try:
        answer: object = tool.available_when(context)
        if inspect.iscoroutine(answer):  # it would count as true
            answer.close()
            raise TypeError("available_when must not be async")
    except (Exception, SystemExit):
        log.exception("available_when of %s failed, so the tool is unavailable", tool.name)
        return False
    return bool(answer)


def preferred_version(versions: Iterable[Tool], context: Context, is_down: Callable[[Tool], bool]) -> Tool | None:
    """Return the first of `versions` that the caller may use, skipping those that are down if another is up."""
    permitted = [tool for tool in versions if permits(tool, context)]
    return min(permitted, key=is_down, default=None)


def wire_name(name: str) -> str:
    """Return a tool's name in a form that providers accept. It is the same in every process."""
    return name if _LEGAL_NAME.fullmatch(name) else _legal_form(name, "tool")


def wire_key(name: str) -> str:
    """Return a parameter's name in a form that providers accept. It is the same in every process."""
    return name if _LEGAL_KEY.fullmatch(name) else _legal_form(name, "field")


def standard_form(schema: Schema) -> Schema:
    """Return `schema` without its `$schema`, if that names a dialect that a validator would have to download."""
    if re.fullmatch(r"https?://json-schema\.org/draft(-0[467]|/2019-09|/2020-12)/schema#?", str(schema.get("$schema"))):
        return schema
    return {keyword: value for keyword, value in schema.items() if keyword != "$schema"}


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise DefinitionError(f"A tool's name must be text, not {name!r}.")
    if len(name) > MAX_NAME_LENGTH or re.search(r"[@\x00-\x1f]", name.strip()):
        raise DefinitionError(
            f"The tool name {name[:80]!r} must be one line of at most {MAX_NAME_LENGTH} characters, with no '@'."
        )
    return name.strip()


def _written_parameters(name: str, parameters: object) -> Schema:
    """Return a copy of the schema as its author wrote it, if it can be that of a tool's arguments."""
    if parameters is None or parameters == {}:
        return {"type": "object", "properties": {}}
    example = '{"type": "object", "properties": {"city": {"type": "string"}}}'
    if not isinstance(parameters, Mapping) or not _may_be_object(parameters.get("type")):
        raise DefinitionError(f"Tool {name!r}: parameters must be the JSON Schema of an object, such as {example}.")
    if not parameters.keys() & {"type", "properties", "$ref", "allOf", "anyOf", "oneOf"}:
        raise DefinitionError(f"Tool {name!r}: its parameters must stand under 'properties', as in {example}.")
    if nests_deeper(parameters):
        raise DefinitionError(f"Tool {name!r}: its schema nests more than {MAX_DEPTH} levels deep.")
    return _json_copy(name, {"type": "object", **parameters}, allow_nan=True)


def _may_be_object(kind: object) -> bool:
    try:
        return not kind or "object" in as_type(kind)
    except ValueError:
        return False


def _normalised(written: Schema) -> tuple[Schema, list[Repair]]:
    """Normalise the schema of a tool's arguments, which are an object and never null."""
    schema, repairs = normalise({keyword: value for keyword, value in written.items() if keyword != "nullable"})
    return schema | {"type": "object"}, repairs


def _checked_parameters(name: str, schema: Schema) -> Schema:
    import jsonschema_rs

    schema = _json_copy(name, schema, allow_nan=False)
    try:
        _meta_validator(standard_form(schema).get("$schema", _DEFAULT_DIALECT)).validate(schema)
    except jsonschema_rs.ValidationError as error:
        place = ".".join(map(str, error.instance_path))
        raise DefinitionError(f"Tool {name!r}: its schema is invalid at {place}: {error.message}.") from None
    return schema


@cache
def _meta_validator(dialect: str) -> "jsonschema_rs.Validator":
    """Formats are not checked, since older drafts would refuse patterns that work, such as `(?i)yes`."""
    import jsonschema_rs

    uri = re.sub(r"^https?(?=.*draft-0)", "http", re.sub(r"^https?", "https", dialect)).rstrip("#")
    return jsonschema_rs.validator_for({"$schema": dialect, "$ref": uri}, offline=True, validate_formats=False)


def _json_copy(name: str, schema: Schema, *, allow_nan: bool) -> Schema:
    try:
        return dict(json.loads(json.dumps(schema, allow_nan=allow_nan)))
    except (TypeError, ValueError) as error:
        raise DefinitionError(f"Tool {name!r}: its schema is not JSON: {error}.") from None


def _legal_form(name: str, noun: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")
    if not readable[:1].isalpha():
        readable = f"{noun}_{readable}".rstrip("_")
    return f"{readable[:55]}_{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
