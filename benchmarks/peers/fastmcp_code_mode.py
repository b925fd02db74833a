"""FastMCP's code mode with its defaults, in a proxy around one client that stays connected, which is the faster way."""

import asyncio
import json
import sys
from pathlib import Path

from fastmcp import Client
from fastmcp.experimental.transforms.code_mode import CodeMode
from fastmcp.server import create_proxy


async def main(config: dict) -> None:
    async with Client(config) as client:
        proxy = create_proxy(client)
        proxy.add_transform(CodeMode())
        await proxy.run_async(show_banner=False)


asyncio.run(main(json.loads(Path(sys.argv[1]).read_text())))
