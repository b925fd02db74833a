"""Toolspec, a plain-text way to describe tools. docs/toolspec.md has the format."""
