"""The definition of `run_code`. Its calls go to `Programs`, and never to the executor."""

from agent_reach.catalog.registry import RUN_CODE_NAME
from agent_reach.catalog.tool import Tool

_DESCRIPTION = (
    "Run a Python program that calls tools, to filter, join, copy or loop over data without reading it all. "
    "`await call_tool(name, arguments)` gives a tool's value as dicts and lists, or raises RuntimeError. "
    "Its type follows `->` in the tool's definition; a tool with none may give JSON as text. "
    "The last expression is the result: return only what you need. "
    "Calls in one asyncio.gather are approved together. "
    "There are no files, network or packages, only modules such as json, re, datetime and collections."
)


def _run_code(code: str) -> None:
    """Gives the guard the signature to check a call against."""


RUN_CODE = Tool(
    RUN_CODE_NAME,
    _DESCRIPTION,
    {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]},
    _run_code,
    risk="medium",
    idempotent=True,
)
