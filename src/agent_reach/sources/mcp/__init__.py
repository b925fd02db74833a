"""MCP servers as tools. Only `entries` may be imported without the `mcp` extra."""
