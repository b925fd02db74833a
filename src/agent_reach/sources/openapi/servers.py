"""Decides where each operation is sent, and which origin is the API's own."""

from httpx2 import URL, InvalidURL

from agent_reach.errors import ConfigError, DefinitionError
from agent_reach.sources.openapi.document import Document, Node, Operation, field
from agent_reach.sources.openapi.paths import VARIABLE


class Servers:
    """`home` is None where nothing says where the API is. Its tools can then only be routed."""

    def __init__(self, document: Document, fetched_from: URL | None, base_url: URL | None) -> None:
        self._base_url = base_url
        self._anchor = base_url or fetched_from
        self.home = base_url or self._absolute(_first_server(document.root) or "/")
        self._anchor = self._anchor or self.home

    def of(self, operation: Operation) -> URL | None:
        """Once the owner has given `base_url`, nothing goes to another origin."""
        written = _first_server(operation.own) or _first_server(operation.shared)
        own = self._absolute(written) if written else None
        if own is None or (self._base_url and origin_of(own) != origin_of(self._base_url)):
            return self.home
        return own

    def _absolute(self, written: str) -> URL | None:
        if VARIABLE.search(written):
            return None
        try:
            url = self._anchor.join(written) if self._anchor else URL(written)
        except (InvalidURL, ValueError):
            raise DefinitionError(f"the server {written!r:.100} is not a URL. Give base_url in its place.") from None
        return url.copy_with(query=None, fragment=None) if _is_usable(url) else None


def given_url(written: str, what: str) -> URL:
    """The error does not repeat it, since it may hold a secret."""
    try:
        if _is_usable(url := URL(written.strip())):
            return url
    except InvalidURL:
        pass
    raise ConfigError(f"{what} must be an http:// or https:// URL, with no user or password in it.")


def origin_of(url: URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _is_usable(url: URL) -> bool:
    return url.scheme in ("http", "https") and bool(url.host) and not url.userinfo and 0 <= (url.port or 0) < 2**16


def _first_server(node: Node) -> str:
    """Its URL, with the default of each variable that has one."""
    if not (servers := field(node, "servers", list)):
        return ""
    if not isinstance(server := servers[0], dict):
        raise DefinitionError("each of the servers must be an object with a url.")
    variables = field(server, "variables", dict)
    return VARIABLE.sub(
        lambda variable: str(field(variables, variable[1], dict).get("default", variable[0])), field(server, "url", str)
    ).strip()
