"""What the owner says about an API, beside its document."""

from collections.abc import Mapping
from typing import Any, TypedDict

from agent_reach.errors import ConfigError

DEFAULT_MAX_RESPONSE_BYTES = 5 * 2**20


class ApiOptions(TypedDict, total=False):
    """docs/openapi.md explains each."""

    name: str
    base_url: str
    credentials: Mapping[str, str]
    headers: Mapping[str, str]
    max_response_bytes: int


def check_api_options(options: Mapping[str, Any]) -> None:
    """They may come from TOML. No value is repeated in an error, since it may be a secret."""
    for option in ("name", "base_url"):
        if not isinstance(options.get(option, ""), str):
            raise ConfigError(f"An API's {option} must be text.")
    for option, example in {"credentials": "SCHEME", "headers": "Authorization"}.items():
        table = options.get(option, {})
        if not isinstance(table, Mapping) or not all(isinstance(text, str) for pair in table.items() for text in pair):
            raise ConfigError(f'An API\'s {option} must map names to text, as in {example} = "${{VARIABLE}}".')
    limit = options.get("max_response_bytes", DEFAULT_MAX_RESPONSE_BYTES)
    if type(limit) is not int or limit < 1:
        raise ConfigError("An API's max_response_bytes must be a whole number above 0.")
