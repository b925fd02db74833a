"""Turns the owner's credentials into what a request carries. The document says where they go, never what they are."""

import re
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote

from agent_reach.errors import ConfigError, DefinitionError, did_you_mean
from agent_reach.sources.openapi.document import Document, Operation, field
from agent_reach.sources.openapi.headers import folded, has_control_character, is_framing, is_header_name, is_off_limits
from agent_reach.sources.openapi.secrecy import Secrets
from agent_reach.sources.openapi.styles import Pair

Choices = list[list[str]]
"""The sets of security schemes that an operation accepts. An empty set is no credential at all."""

_SECRET_HEADER = re.compile("auth|key|token|secret|password|cookie|session", re.IGNORECASE)


@dataclass(repr=False)
class Proof:
    """What one request carries. The query is escaped."""

    headers: dict[str, str]
    query: list[Pair]
    cookies: list[Pair]


class _Scheme(NamedTuple):
    place: str
    name: str
    prefix: str = ""


class Credentials:
    """Variables are read on each call, so a token may be replaced, and none is needed merely to route."""

    def __init__(
        self, document: Document, given: Mapping[str, str], headers: Mapping[str, str], secrets: Secrets
    ) -> None:
        declared = field(field(document.root, "components", dict), "securitySchemes", dict)
        self._schemes = {str(name): found for name, node in declared.items() if (found := _scheme(node, document))}
        self._given, self._headers, self._secrets = dict(given), dict(headers), secrets
        self._default = field(document.root, "security", list)
        self._reserved = {(scheme.place, folded(scheme.name)) for scheme in self._schemes.values()}
        self._reserved |= {("header", folded(name)) for name in headers}
        if unknown := given.keys() - self._schemes.keys():
            raise ConfigError(_no_such_scheme(min(unknown), list(map(str, declared))))

    def is_reserved(self, place: str, name: str) -> bool:
        return (place, folded(name)) in self._reserved or (place == "header" and is_off_limits(name))

    def use_everywhere(self) -> None:
        """For a document that declares schemes, and never says where they apply."""
        self._default = [dict.fromkeys(self._given)]

    def choices_for(self, operation: Operation) -> Choices:
        is_own = operation.own.get("security") is not None
        listed = field(operation.own, "security", list) if is_own else self._default
        if not all(isinstance(choice, dict) for choice in listed):
            raise DefinitionError("each entry of security must be an object.")
        return [list(map(str, choice)) for choice in listed]

    def proof(self, choices: Choices) -> Proof:
        """By the first choice that the owner has provided for. Raises `DefinitionError` for an unset variable."""
        problems = []
        for choice in sorted(self._provided(choices), key=lambda choice: not choice) or [[]]:
            try:
                return self._proof(choice)
            except DefinitionError as problem:
                problems.append(problem)
        raise problems[0]

    def lacking(self, choices: Choices) -> str:
        """The schemes that the operation asks for, if the owner has provided for none."""
        return "" if any(self._provided(choices)) else " or ".join(" and ".join(choice) for choice in choices if choice)

    def _provided(self, choices: Choices) -> Choices:
        return [choice for choice in choices if self._given.keys() >= set(choice)]

    def _proof(self, choice: list[str]) -> Proof:
        proof = Proof(filled_headers(self._headers, self._secrets), [], [])
        for name in choice:
            scheme, value = self._schemes[name], _filled(self._given[name], f"the credential {name}", self._secrets)
            self._secrets.keep_secret(value)
            if scheme.place == "query":
                proof.query.append((quote(scheme.name, safe=""), quote(value, safe="")))
            elif scheme.place == "cookie":
                proof.cookies.append((scheme.name, value))
            else:
                proof.headers[scheme.name.lower()] = self._in_header(scheme.prefix, value)
        return proof

    def _in_header(self, prefix: str, value: str) -> str:
        if prefix and value.lower().startswith(prefix.lower()):
            value = value[len(prefix) :]
        elif prefix == "Basic ":
            user, _, password = value.partition(":")
            self._secrets.keep_secret(password or user)
            value = b64encode(f"{user}:{password}".encode()).decode()
        self._secrets.keep_secret(value)
        return prefix + value


def check_headers(headers: Mapping[str, str]) -> None:
    for name in headers:
        if not is_header_name(name) or is_framing(name):
            raise ConfigError(f"An API's headers cannot hold one named {name.partition(':')[0]!r}.")


def filled_headers(headers: Mapping[str, str], secrets: Secrets) -> dict[str, str]:
    filled = {name.lower(): _filled(text, f"the header {name}", secrets) for name, text in headers.items()}
    for name, value in filled.items():
        if _SECRET_HEADER.search(name):  # it may have been written out, with no variable
            secrets.keep_secret(value.rpartition(" ")[2])
    return filled


def _filled(text: str, what: str, secrets: Secrets) -> str:
    try:
        value = secrets.fill(text).strip()  # a token read from a file ends in a line break
    except DefinitionError as error:
        raise DefinitionError(f"{what} is missing: {error}") from None
    if not value or has_control_character(value):
        problem = "has a line break or a control character in it" if value else "is empty"
        variables = "".join(f" Check {variable}." for variable in re.findall(r"\$\{[\w:]+\}", text))
        raise DefinitionError(f"{what} {problem}.{variables}")
    return value


def _scheme(written: object, document: Document) -> _Scheme | None:
    """None for one that is broken, or that takes more than a fixed value."""
    try:
        node = document.resolved(written)
    except DefinitionError:
        return None
    kind, place, name, word = (str(node.get(key) or "") for key in ("type", "in", "name", "scheme"))
    if kind == "apiKey" and name and (place == "query" or (place in ("header", "cookie") and is_header_name(name))):
        return _Scheme(place, name)
    if kind in ("oauth2", "openIdConnect"):
        return _Scheme("header", "Authorization", "Bearer ")
    if kind == "http" and is_header_name(word) and word.lower() != "digest":
        return _Scheme("header", "Authorization", f"{word.capitalize()} ")
    return None


def _no_such_scheme(name: str, declared: list[str]) -> str:
    advice = 'A header can be given as it is: headers = {Authorization = "Bearer ${TOKEN}"}.'
    if name in declared:
        return f"The security scheme {name!r} is of a kind that cannot be used. {advice}"
    known = f"It has {', '.join(declared)}.{did_you_mean(name, declared)}" if declared else f"It has none. {advice}"
    return f"The document has no security scheme {name!r}. {known}"
