"""An MCP server made with the official SDK. With a port it serves HTTP, and wants the token `open-sesame`."""

import asyncio
import socket
import sys

import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.types import ToolAnnotations
from starlette.responses import Response

server = MCPServer("bins", log_level="ERROR")
READS = ToolAnnotations(read_only_hint=True)


@server.tool(annotations=READS)
def count(aisle: int, context: str = "") -> dict[str, int]:
    """Count the bins in an aisle."""
    return {"bins": aisle * 2}


@server.tool(annotations=READS)
def revision(ctx: Context) -> str:
    """The revision of the protocol that is spoken."""
    return ctx.protocol_version


@server.tool(annotations=READS)
def photo() -> Image:
    """A photograph of the warehouse."""
    return Image(data=bytes(2_000_000), format="png")


@server.tool(annotations=ToolAnnotations(destructive_hint=False))
async def restock(marker: str) -> str:
    """Takes a long time."""
    open(marker, "w").close()  # noqa: ASYNC230
    await asyncio.sleep(100)
    return "restocked"


@server.tool(annotations=READS)
async def grow(ctx: Context) -> str:
    """Swap one tool for another."""
    server.remove_tool("photo")
    server.add_tool(lambda: "dry", "humidity", description="Measure the humidity of the air.", annotations=READS)
    await ctx.notify_tools_changed()
    return "grown"


def guarded(app):
    async def check(scope, receive, send):
        is_refused = scope["type"] == "http" and (b"authorization", b"Bearer open-sesame") not in scope["headers"]
        await (Response(status_code=401) if is_refused else app)(scope, receive, send)

    return check


if len(sys.argv) == 1:
    server.run()
else:
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    print(listener.getsockname()[1], flush=True)
    app = server.sse_app() if "sse" in sys.argv else server.streamable_http_app()
    uvicorn.Server(uvicorn.Config(guarded(app), log_level="critical", ws="none")).run([listener])
