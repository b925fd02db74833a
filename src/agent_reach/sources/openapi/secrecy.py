"""Keeps credentials out of what comes back, and out of the HTTP client's logs."""

import html
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote

from agent_reach.sources.placeholders import Placeholders

_CLIENT_LOGS = ("httpx2", "httpcore2.connection", "httpcore2.http11", "httpcore2.proxy", "httpcore2.socks")
_in_use: ContextVar["Secrets | None"] = ContextVar("secrets_in_use", default=None)


class Secrets(Placeholders):
    """Whatever was filled in from the environment, in each form in which a server is likely to echo it."""

    def keep_secret(self, value: str) -> None:
        value = value.strip()
        in_json = json.dumps(value)[1:-1]
        in_lower_case = re.sub("%..", lambda escape: escape[0].lower(), quote(value, safe=""))
        for form in {value, in_json, in_json.replace("/", "\\/"), html.escape(value), quote(value), in_lower_case}:
            super().keep_secret(form)

    def masked_data(self, value: Any) -> Any:
        """For parsed JSON, where no escape can hide a secret."""
        if isinstance(value, dict):
            return {self.masked(key): self.masked_data(held) for key, held in value.items()}
        if isinstance(value, list):
            return list(map(self.masked_data, value))
        return value if (masked := self.masked(str(value))) == str(value) else masked

    @contextmanager
    def kept_from_logs(self) -> Iterator[None]:
        """httpx2 logs each URL, and httpcore2 each response's headers. Other users of them are left alone."""
        for name in _CLIENT_LOGS:
            logging.getLogger(name).addFilter(_mask_record)
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)


def _mask_record(record: logging.LogRecord) -> bool:
    if (secrets := _in_use.get()) is not None:
        record.msg, record.args = re.sub(r"\?[^\s\"]+", "?…", secrets.masked(record.getMessage())), ()
    return True
