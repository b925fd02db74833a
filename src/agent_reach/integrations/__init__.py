"""Routing and the guard, for an agent of another framework. Each public module is an extra, and exports one name."""
