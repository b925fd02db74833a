"""The loops that put a model to work."""
