"""What the owner says about an API, beside its document."""

from collections.abc import Mapping
from typing import TypedDict


class ApiOptions(TypedDict, total=False):
    """docs/openapi.md explains each."""

    name: str
    base_url: str
    credentials: Mapping[str, str]
    headers: Mapping[str, str]
