"""The sessions of those who have signed in to the console.

A cookie is signed with the token that it was given for, so it follows that token's scopes and ends with it. It is valid
only while the state has its row, so signing out ends it on every replica. A browser sends a cookie to every port of a
host, so the cookie is not the token, and opens only the console.
"""

import hmac
import secrets
import time
from contextlib import suppress
from typing import NamedTuple

from starlette.requests import Request

from agent_reach.errors import StateError
from agent_reach.lru import LRUCache
from agent_reach.server.auth import CONSOLE, Principal, TokenStore, is_under, principal_of_user
from agent_reach.server.oidc import OidcVerifier, expiry_of
from agent_reach.state.state import State
from agent_reach.types.context import Caller

SECONDS_SIGNED_IN = 12 * 3600
SECONDS_WITHOUT_STATE = 15 * 60

_COOKIE_PREFIX = "reach_session_"
_MAX_COOKIES = 8
_MAX_SIGNED_OUT = 1000
_STORED, _UNSTORED = "stored", "unstored"
_PAGES_WITHOUT_STATE = ("playground", "servers", "tools")


class _SessionCookie(NamedTuple):
    """A cookie with a valid signature. `holder` is the principal of its static token, or None for the OIDC provider."""

    value: str
    holder: Principal | None

    @property
    def is_stored(self) -> bool:
        return self.value.startswith(_STORED)


class ConsoleSessions:
    """Begins, finds and ends sessions. The methods block, and raise `StateError`."""

    def __init__(self, state: State, tokens: TokenStore, oidc: OidcVerifier | None) -> None:
        self.tokens = tokens
        self._state = state
        self._oidc_key = oidc.setting.model_dump_json() if oidc else None  # so that new roles end the sessions
        self._signed_out = LRUCache[str, bool](_MAX_SIGNED_OUT)  # for when the state cannot say

    def begin(self, token: str, principal: Principal) -> str:
        """Return the cookie of a new session for a verified token. Only the owner gets one if the state is broken."""
        key, expires_at = token, time.time() + SECONDS_SIGNED_IN
        if principal.by_oidc and self._oidc_key:
            key, expires_at = self._oidc_key, min(expires_at, expiry_of(token))
        cookie = _new_cookie(_STORED, key, expires_at)
        try:
            self._state.stores.console.add_session(cookie, principal.context, expires_at)
        except StateError:
            if not principal.is_owner:
                raise
            return _new_cookie(_UNSTORED, key, time.time() + SECONDS_WITHOUT_STATE)
        return cookie

    def principal_of(self, request: Request, path: str) -> Principal | None:
        """Return who is signed in for this request to the page at `path`, or None."""
        for cookie in self._cookies(request):
            is_owner_reading = request.method == "GET" and cookie.holder is not None and cookie.holder.is_owner
            try:
                principal = self._stored_principal(cookie)
            except StateError:
                if is_owner_reading and _opens_without_state(cookie, path):
                    return cookie.holder
                raise
            if principal:
                return principal
            if is_owner_reading and not cookie.is_stored and path == CONSOLE:  # a full disk can still be read
                return cookie.holder
        return None

    def end(self, request: Request) -> None:
        """End the session of this request's browser."""
        for cookie in self._cookies(request):
            self._signed_out.put(cookie.value, True)
            if cookie.is_stored:
                self._state.stores.console.end_session(cookie.value)

    def _stored_principal(self, cookie: _SessionCookie) -> Principal | None:
        if (context := self._state.stores.console.session(cookie.value)) is None:
            return None
        if cookie.holder is None:
            return principal_of_user(context, by_oidc=True)
        then, now = (Caller.of(each, None).conversation_key for each in (context, cookie.holder.context))
        return cookie.holder if then == now else None

    def _cookies(self, request: Request) -> list[_SessionCookie]:
        """Replicas may have different ports, so a cookie counts whichever port it is named for."""
        keys: dict[str, Principal | None] = {**self.tokens.principals}
        if self._oidc_key:
            keys[self._oidc_key] = None
        offered = [value for name, value in request.cookies.items() if name.startswith(_COOKIE_PREFIX)]
        return [
            _SessionCookie(value, holder)
            for value in offered[-_MAX_COOKIES:]
            for key, holder in keys.items()
            if _is_valid(value, key) and not self._signed_out.get(value)
        ]


def cookie_name(request: Request) -> str:
    """Return the name to set the cookie under. It has the port, so that two servers on one host do not clash."""
    with suppress(ValueError):
        return f"{_COOKIE_PREFIX}{request.url.port or ''}"
    return _COOKIE_PREFIX


def _opens_without_state(cookie: _SessionCookie, path: str) -> bool:
    """A stored session may have been signed out long ago, so it gets only the overview, which then has only alerts."""
    return path == CONSOLE or (not cookie.is_stored and is_under(path, _PAGES_WITHOUT_STATE))


def _new_cookie(kind: str, key: str, expires_at: float) -> str:
    return _signed(f"{kind}.{int(expires_at)}.{secrets.token_hex(16)}", key)


def _signed(text: str, key: str) -> str:
    return f"{text}.{hmac.digest(key.encode(), text.encode(), 'sha256').hex()}"


def _is_valid(cookie: str, key: str) -> bool:
    is_signed = cookie.isascii() and hmac.compare_digest(_signed(cookie.rpartition(".")[0], key), cookie)
    return is_signed and (expiry := cookie.split(".")[1]).isdigit() and float(expiry) > time.time()
