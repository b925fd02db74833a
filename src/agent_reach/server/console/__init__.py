"""The console: pages for the owner, rendered on the server."""

from fastapi import FastAPI

from agent_reach.reach import Reach
from agent_reach.server.gate import Keys


def add_console(app: FastAPI, reach: Reach, keys: Keys) -> None:
    pass
