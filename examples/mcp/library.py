"""A small MCP server, for trying Agent-Reach with nothing else to install."""

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("library", log_level="ERROR")
copies = {"Dune": 2, "三体": 1}


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def count_copies(title: str) -> dict[str, int]:
    """How many copies of a book are on the shelf."""
    return {"copies": copies.get(title, 0)}


@server.tool()
def lend(title: str) -> str:
    """Lend a book to a reader."""
    if not copies.get(title):
        return f"There is no copy of {title} left."
    copies[title] -= 1
    return f"{title} is lent."


if __name__ == "__main__":
    server.run()
