"""Serves the gateway on the standard streams, which nothing else in the process can then touch."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

import anyio
from mcp.server.stdio import stdio_server

from agent_reach.reach import Reach
from agent_reach.server.gateway import mcp_server
from agent_reach.server.grant import Grant


@contextmanager
def private_streams() -> Iterator[tuple[TextIO, TextIO]]:
    """For good, stdout leads to stderr and stdin is empty: for `print`, C code and child processes alike.

    The SDK does the same only while it serves, and a file of tools may print as it loads, or at exit.
    """
    sys.stdout.flush()
    reading = open(os.dup(0), encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115 - closing would wait for a read
    with open(os.dup(1), "w", encoding="utf-8", newline="\n") as writing:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        yield reading, writing


async def serve(reach: Reach, grant: Grant, reading: TextIO, writing: TextIO) -> None:
    """Until the client closes its end."""
    server = mcp_server(reach, lambda _: grant)
    async with stdio_server(anyio.wrap_file(reading), anyio.wrap_file(writing)) as (requests, answers):
        await server.run(requests, answers, server.create_initialization_options())
