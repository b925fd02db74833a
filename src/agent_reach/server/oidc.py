"""Verifies the access tokens of a company's OpenID Connect provider, and maps their claims to a caller."""

import asyncio
import logging
import math
import time
from collections.abc import Mapping
from typing import Any

import httpx2
import jwt
from starlette.exceptions import HTTPException

from agent_reach import forks
from agent_reach.config import OidcSetting
from agent_reach.server.auth import Principal, check_scopes, principal_of_user
from agent_reach.types.context import Caller, Context

log = logging.getLogger("agent_reach.server")

SECONDS_TO_KEEP_KEYS = 300.0
SECONDS_BETWEEN_FETCHES = 10.0  # so that tokens with unknown keys cannot flood the provider
SECONDS_OF_CLOCK_SKEW = 30

_SECONDS_TO_FETCH = 5.0
_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
_REASONS: dict[type[Exception], str] = {
    jwt.ExpiredSignatureError: "it has expired",
    jwt.ImmatureSignatureError: "it is not valid yet",
    jwt.InvalidAudienceError: "it is for another audience",
    jwt.InvalidIssuerError: "it is from another issuer",
}


class TokenRefused(Exception):
    """A token is not accepted. The message says why, and holds nothing from the token."""


class OidcVerifier:
    """Checks a JWT's signature, issuer, audience and expiry. Raises `ConfigError` for a bad setting."""

    def __init__(self, setting: OidcSetting) -> None:
        for name, scopes in setting.roles.items():
            check_scopes(f"The role {name!r} of oidc", scopes)
        self.setting = setting
        self._keys = _SigningKeys(setting)

    async def principal_for(self, token: str) -> Principal:
        """Return whom a token stands for. Raises `TokenRefused`, or `HTTPException` if the keys cannot be fetched."""
        try:
            key = await self._keys.find(jwt.get_unverified_header(token).get("kid"))
            claims = jwt.decode(
                token,
                key.key,
                _ALGORITHMS,
                {"require": ["exp", "iss", "aud"]},
                audience=self.setting.audience,
                issuer=self.setting.issuer,
                leeway=SECONDS_OF_CLOCK_SKEW,
            )
        except jwt.MissingRequiredClaimError as error:
            raise TokenRefused(f"it lacks the claim {error.claim}") from None
        except (jwt.PyJWTError, TypeError, ValueError) as error:  # the last two, if the key is of another type
            raise TokenRefused(_REASONS.get(type(error), "it is not signed by the issuer")) from None
        return principal_of_user(self._context_of(claims), by_oidc=True)

    def _context_of(self, claims: Mapping[str, Any]) -> Context:
        setting = self.setting
        if setting.user_claim == "email" and claims.get("email_verified") in (False, "false"):
            raise TokenRefused("its email address is not verified")
        # Many providers let a client ask for any scope, so only a role can give one of ours.
        scopes = {each for each in _words(_claim(claims, setting.scopes_claim)) if not each.startswith("reach:")}
        roles = _claim(claims, setting.roles_claim)
        for role in [roles] if isinstance(roles, str) else _words(roles):
            scopes.update(setting.roles.get(role, ()))
        tenant = _id(claims, setting.tenant_claim) if setting.tenant_claim else None
        context = Context(_id(claims, setting.user_claim), scopes, tenant=tenant)
        try:
            Caller.of(context, None)
        except ValueError:
            raise TokenRefused("the id of its user or tenant is too long") from None
        return context


class _SigningKeys:
    """The provider's public keys. While the provider is down, the last ones stay in use."""

    def __init__(self, setting: OidcSetting) -> None:
        self._setting = setting
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at = self._tried_at = -math.inf
        self._is_fetching = False
        forks.after_fork(self._forget_fetch)

    async def find(self, key_id: str | None) -> jwt.PyJWK:
        while self._is_fetching and self._match(key_id) is None:  # noqa: ASYNC110 - callers may be on several loops
            await asyncio.sleep(0.02)
        now = time.monotonic()
        is_wanted = self._match(key_id) is None or now > self._fetched_at + SECONDS_TO_KEEP_KEYS
        if is_wanted and not self._is_fetching and now >= self._tried_at + SECONDS_BETWEEN_FETCHES:
            await self._refresh()
        if not self._keys:
            retry = {"Retry-After": f"{SECONDS_BETWEEN_FETCHES:.0f}"}
            raise HTTPException(503, "The token cannot be checked, since the issuer's keys cannot be fetched.", retry)
        if (key := self._match(key_id)) is None:
            raise TokenRefused("it is not signed by the issuer")
        return key

    def _match(self, key_id: str | None) -> jwt.PyJWK | None:
        return next((key for key in self._keys if key_id in (None, key.key_id)), None)

    def _forget_fetch(self) -> None:
        self._is_fetching = False

    async def _refresh(self) -> None:
        self._is_fetching = True
        try:
            async with httpx2.AsyncClient(timeout=_SECONDS_TO_FETCH) as client:
                url = self._setting.jwks_url or (await provider_metadata(client, self._setting.issuer))["jwks_uri"]
                keys = jwt.PyJWKSet.from_dict((await client.get(url)).raise_for_status().json())
            self._keys = [key for key in keys if key.public_key_use in (None, "sig")]
            self._fetched_at = time.monotonic()
        except (httpx2.HTTPError, jwt.PyJWTError, ValueError, KeyError, AttributeError) as error:
            log.warning("The keys of the issuer %s cannot be fetched: %r", self._setting.issuer, error)
        finally:
            self._is_fetching = False
        self._tried_at = time.monotonic()


def expiry_of(token: str) -> float:
    """Return when a token that has been verified expires, as a Unix time."""
    return float(jwt.decode(token, options={"verify_signature": False})["exp"])


async def provider_metadata(client: httpx2.AsyncClient, issuer: str) -> dict[str, Any]:
    """Return a provider's discovery document. Raises `httpx2.HTTPError` or `ValueError`."""
    response = await client.get(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
    metadata: dict[str, Any] = response.raise_for_status().json()
    if metadata.get("issuer") != issuer:
        raise ValueError(f"it calls itself {metadata.get('issuer')}, which oidc.issuer must match exactly")
    return metadata


def _claim(claims: Mapping[str, Any], name: str) -> object:
    """A name may be a URL with dots in it, or a path such as `realm_access.roles`."""
    if name in claims:
        return claims[name]
    first, _, rest = name.partition(".")
    return _claim(claims[first], rest) if isinstance(claims.get(first), Mapping) else None


def _id(claims: Mapping[str, Any], name: str) -> str:
    value = _claim(claims, name)
    if type(value) not in (str, int) or value == "":
        raise TokenRefused(f"it lacks the claim {name}")
    return str(value)


def _words(value: object) -> list[str]:
    if isinstance(value, list):
        return [each for each in value if isinstance(each, str)]
    return value.split() if isinstance(value, str) else []
