"""The MCP server that each gateway stands in front of."""

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("echo", log_level="ERROR")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def read(text: str) -> str:
    return text


@server.tool(annotations=ToolAnnotations(destructive_hint=False))
async def write(text: str) -> str:
    return text


server.run()
