"""Splits identifiers into words."""

import re

HAN = "\u3400-\u9fff\uf900-\ufaff"

_CASE_CHANGE = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_WORD = re.compile(rf"[{HAN}]+|[^\W_{HAN}]+")
_HAN = re.compile(f"[{HAN}]")


def split_words(text: str) -> list[str]:
    """`getHTTPStatus_查询` gives `get`, `HTTP`, `Status` and `查询`. A run of Chinese stays whole."""
    return _WORD.findall(_CASE_CHANGE.sub(" ", text))


def has_chinese(text: str) -> bool:
    return _HAN.search(text) is not None
