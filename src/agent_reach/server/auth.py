"""Authenticates HTTP requests: finds whom a request acts for, and what they may do."""

import hmac
import inspect
import logging
import secrets
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from agent_reach.config import ReachConfig
from agent_reach.errors import ConfigError, DefinitionError
from agent_reach.sources.placeholders import Placeholders
from agent_reach.types.context import Caller, Context, tenant_of

log = logging.getLogger("agent_reach.server")

OWNER_SCOPE = "reach:owner"
APPROVE_SCOPE = "reach:approve"
APPROVE_OWN_SCOPE = "reach:approve-own"
EDIT_SCOPE = "reach:edit"
STATS_SCOPE = "reach:stats"
EXPORT_SCOPE = "reach:export"
MIN_TOKEN_LENGTH = 16

CONSOLE = "/console"
LOGIN = "/console/login"
LOGOUT = "/console/logout"
CONNECT = "/console/connect/"
STATIC = "/console/static/"

_APPROVERS_PAGES = ("approvals", "calls", "decisions")
_SCOPES = (APPROVE_SCOPE, APPROVE_OWN_SCOPE, EDIT_SCOPE, STATS_SCOPE, EXPORT_SCOPE)


@dataclass(frozen=True)
class Principal:
    """The caller that a request acts for.

    `approver` is the name under which their decisions are recorded, or None if they may make none. The owner holds the
    server's own token or `OWNER_SCOPE`, and may see everything. Anonymous callers cannot be told apart, so nothing that
    is stored is theirs.
    """

    context: Context
    approver: str | None
    is_owner: bool = False
    is_anonymous: bool = False
    by_oidc: bool = False

    @property
    def tenant(self) -> str | None:
        """The only tenant whose calls and figures this caller may see, or None if they belong to none."""
        return tenant_of(self.context) or None

    @property
    def own_approver(self) -> str | None:
        """The name under which this caller decides their own calls, or None if they may not."""
        user = Caller.of(self.context, None).user if APPROVE_OWN_SCOPE in self.context.scopes else ""
        return self.approver or user or None

    @property
    def may_edit(self) -> bool:
        """Whether this caller may change the arguments of a call that they approve."""
        return self.is_owner or EDIT_SCOPE in self.context.scopes

    @property
    def may_read_stats(self) -> bool:
        """Whether this caller may read statistics and metrics."""
        return self.is_owner or STATS_SCOPE in self.context.scopes

    @property
    def may_use_console(self) -> bool:
        """Whether any page of the console is open to this caller."""
        return self.is_owner or self.own_approver is not None

    def may_open(self, path: str) -> bool:
        """Whether this caller may use the console's page or form at `path`. The page chooses which calls they see."""
        return self.is_owner or (self.may_use_console and is_under(path, _APPROVERS_PAGES))

    def conversation(self, named: str | None = None, idempotency_key: str | None = None) -> str | None:
        """Return the conversation that a request acts in. Each request of an anonymous caller has a new one.

        Raises `HTTPException` if an anonymous caller names a conversation or a key, which could be another's.
        """
        if not self.is_anonymous:
            return named
        if named is not None or idempotency_key is not None:
            raise HTTPException(403, "A caller with no user cannot name a conversation or send an Idempotency-Key.")
        return secrets.token_hex(16)


def principals_by_token(config: ReachConfig, owner_token: str, owner: Principal) -> dict[str, Principal]:
    """Map the owner's token and each configured token to its principal. Raises `ConfigError` for a bad token."""
    if not owner_token:
        raise ConfigError("The setting token is blank.")
    principals = {owner_token: owner}
    for name, holder in config.tokens.items():
        try:
            token = Placeholders().fill(holder.token.get_secret_value()).strip()
        except DefinitionError as error:
            raise ConfigError(f"The token {name!r}: {error}") from None
        if len(token) < MIN_TOKEN_LENGTH or token in principals:
            raise ConfigError(
                f"The token {name!r} must have {MIN_TOKEN_LENGTH} characters or more, and be unlike the others."
            )
        check_scopes(f"The token {name!r}", holder.scopes)
        principals[token] = principal_of_user(Context(holder.user or name, holder.scopes, tenant=holder.tenant))
    return principals


def principal_of_user(context: Context, *, by_oidc: bool = False) -> Principal:
    """Return the principal of a token that names a user."""
    return Principal(context, context.user if APPROVE_SCOPE in context.scopes else None, by_oidc=by_oidc)


def check_scopes(holder: str, scopes: Collection[str]) -> None:
    """Raise `ConfigError` if a scope starts with `reach:` and is not one that a token can have."""
    if unknown := {scope for scope in scopes if scope.startswith("reach:")} - set(_SCOPES):
        raise ConfigError(f"{holder} has the scope {min(unknown)!r}. Ours are {', '.join(_SCOPES)}.")


class TokenStore:
    """Finds the principal of a static token."""

    def __init__(self, principals: Mapping[str, Principal]) -> None:
        self.principals: Mapping[str, Principal] = {}
        self.replace(principals)

    def replace(self, principals: Mapping[str, Principal]) -> None:
        """Accept these tokens and no others. An unchanged token keeps its principal, and with it its rate limit."""
        kept = {token: each for token, each in self.principals.items() if principals.get(token) == each}
        self.principals = {**principals, **kept}

    def __iter__(self) -> Iterator[str]:
        return iter(self.principals)

    def principal_for(self, offered: str) -> Principal | None:
        """Return the principal of a token, or None if the token is unknown."""
        matches = (each for token, each in self.principals.items() if _matches_secret(token, offered.strip()))
        return next(matches, None)

    def principal_of(self, request: Request) -> Principal | None:
        """Return the principal of a request's bearer token, or None."""
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        return self.principal_for(offered) if scheme.lower() == "bearer" else None

    @staticmethod
    def limit_key(principal: Principal) -> Hashable:
        """Return what a request is counted under: each static token, and each user of the OIDC provider."""
        return Authenticator.limit_key(principal) if principal.by_oidc else id(principal)


class Authenticator:
    """Finds a request's principal with an application's own function from a request to a `Context`."""

    def __init__(self, authenticate: Callable[[Request], object]) -> None:
        if not callable(authenticate):
            raise TypeError(f"authenticate must be a function, not {type(authenticate).__name__}.")
        self._authenticate = authenticate

    async def principal_of(self, request: Request) -> Principal | None:
        """Return the principal of a request, or None if the function knows no caller."""
        is_async = inspect.iscoroutinefunction(self._authenticate)
        context = self._authenticate(request) if is_async else await run_in_threadpool(self._authenticate, request)
        if inspect.isawaitable(context):
            context = await context
        if context is None:
            return None
        if not isinstance(context, Context):
            raise TypeError(f"authenticate must return a Context or None, not {type(context).__name__}.")
        if context.tenant == "":  # it would count as no tenant, and so let an approver decide for all of them
            raise ValueError("authenticate returned a Context with an empty tenant. For no tenant, use None.")
        for scope in context.scopes:
            if scope.startswith("reach:") and scope not in (OWNER_SCOPE, *_SCOPES):
                _warn_of_unknown_scope(scope)
        user = Caller.of(context, None).user
        if OWNER_SCOPE in context.scopes and context.tenant is None:
            return Principal(context, user or "owner", is_owner=True)
        approver = (user or "anonymous") if APPROVE_SCOPE in context.scopes else None
        return Principal(context, approver, is_anonymous=not user)

    @staticmethod
    def limit_key(principal: Principal) -> Hashable:
        """Return what a request is counted under: each user of each tenant has their own limits."""
        return Caller.of(principal.context, None).conversation_key


def has_bearer_token(request: Request) -> bool:
    """Whether a request offers a bearer token, valid or not."""
    return request.headers.get("authorization", "").lower().startswith("bearer ")


def is_under(path: str, pages: Collection[str]) -> bool:
    """Whether `path` is one of these pages of the console, or below one."""
    return f"{path}/".startswith(tuple(f"{CONSOLE}/{page}/" for page in pages))


def error_response(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    """Return an error in the API's JSON format."""
    return JSONResponse({"detail": detail}, status, headers)


@lru_cache(maxsize=64)  # so that each is logged once
def _warn_of_unknown_scope(scope: str) -> None:
    log.warning("authenticate returned the scope %r, which is not one of Agent-Reach's.", scope)


def _matches_secret(secret: str, offered: str) -> bool:
    return hmac.compare_digest(secret.encode(), offered.encode(errors="replace"))
