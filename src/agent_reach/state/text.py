"""A column that holds any text, on any database."""

import re

import sqlalchemy
from sqlalchemy import Dialect, TypeDecorator

_ESCAPED = re.compile("\x01([\x01\x02])")


class Text(TypeDecorator[str]):
    """PostgreSQL refuses NUL, so there it is stored as the bytes 1 2, and 1 as 1 1."""

    impl = sqlalchemy.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        if value is None or dialect.name != "postgresql":
            return value
        return str(value).replace("\x01", "\x01\x01").replace("\0", "\x01\x02")

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        if value is None or dialect.name != "postgresql":
            return value
        return _ESCAPED.sub(lambda pair: "\0" if pair[1] == "\x02" else "\x01", value)
