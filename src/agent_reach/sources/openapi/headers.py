"""What may stand in a header, and which headers an argument may never set."""

import re

_FRAMING = {"content-length", "transfer-encoding", "connection", "upgrade", "te", "trailer", "expect"}
# They say who calls or how the body is read, or have a proxy send the request elsewhere.
_STEERING = re.compile(
    "host|authorization|cookie|accept|content-type|(accept|content)-encoding|keep-alive|proxy-.*|forwarded"
    "|x-forwarded-.*|x-host|x-(http-)?method(-override)?|x-(original|rewrite)-ur[il]"
)


def folded(name: str) -> str:
    """Many servers read `X_Key` and `x-key` as one header."""
    return name.lower().replace("_", "-")


def is_framing(name: str) -> bool:
    return folded(name) in _FRAMING


def is_off_limits(name: str) -> bool:
    return is_framing(name) or _STEERING.fullmatch(folded(name)) is not None


def is_header_name(name: str) -> bool:
    return re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) is not None


def has_control_character(text: str) -> bool:
    return re.search(r"[\x00-\x1f\x7f]", text) is not None
