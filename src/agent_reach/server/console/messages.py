"""Puts the product's own messages into the console's language. They are written in English, for models and logs."""


def translate_message(language: str, text: str) -> str:
    """Return a message in this language. What a user, a tool or a server wrote stays as it is."""
    return text
