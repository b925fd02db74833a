"""How a connection is made, so that a server that has gone is noticed within seconds."""

import hashlib
import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from agent_reach.errors import ConfigError
from agent_reach.state.location import NOT_A_URL

_UNLESS_GIVEN: dict[str, Any] = {
    "connect_timeout": 3,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
    "application_name": "agent-reach",
    "client_encoding": "utf8",
}
# The server's side of the same: it frees the locks of a machine that has vanished.
_SETTINGS = (
    "SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;"
    "SET tcp_user_timeout = 25000; SET lock_timeout = '30s'; SET idle_in_transaction_session_timeout = '60s';"
    "SET default_transaction_isolation = 'read committed'"
)


def conninfo_of(url: str) -> str:
    try:
        return make_conninfo("", **_UNLESS_GIVEN | conninfo_to_dict(url))
    except psycopg.ProgrammingError as error:  # its message may quote the URL, password and all
        unknown = re.match(r'invalid URI query parameter: ("\w+")', str(error))
        raise ConfigError(f"state has {unknown[1]}, which libpq does not know." if unknown else NOT_A_URL) from None


def connect(conninfo: str, *, autocommit: bool = False) -> psycopg.Connection[Any]:
    connection = psycopg.connect(conninfo, autocommit=True)
    try:
        connection.execute(_SETTINGS)
        connection.autocommit = autocommit
    except BaseException:
        connection.close()
        raise
    return connection


def lock_key(subject: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(["agent-reach", subject]).encode()).digest()[:8], signed=True)
