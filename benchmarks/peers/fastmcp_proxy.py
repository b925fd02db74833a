"""FastMCP's proxy, from its configuration or, which is faster, around one client that stays connected."""

import asyncio
import json
import sys
from pathlib import Path

from fastmcp import Client
from fastmcp.server import create_proxy


async def main(manner: str, config: dict, port: str = "") -> None:
    how = {"transport": "http", "port": int(port), "log_level": "critical"} if port else {}
    if manner == "default":
        await create_proxy(config).run_async(show_banner=False, **how)
        return
    async with Client(config) as client:
        await create_proxy(client).run_async(show_banner=False, **how)


asyncio.run(main(sys.argv[1], json.loads(Path(sys.argv[2]).read_text()), *sys.argv[3:]))
