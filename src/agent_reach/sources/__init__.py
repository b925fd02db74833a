"""How a function or a file becomes tools."""
