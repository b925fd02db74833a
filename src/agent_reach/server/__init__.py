"""The gateway: a catalogue served over MCP and HTTP. It needs the `mcp` or the `server` extra."""
