"""Chooses the console's language, and looks up its phrases in the folder phrases."""

import re
import tomllib
from importlib.resources import files

LANGUAGES = ("en", "zh")

_PREFERENCE = re.compile(r"\s*([a-z]+)[\w-]*\s*(?:;\s*q=([01](?:\.\d*)?))?")

PHRASES: dict[str, list[str]] = {
    f"{section}.{name}": translations
    for file in (files(__package__) / "phrases").iterdir()
    for section, phrases in tomllib.loads(file.read_text("utf-8")).items()
    for name, translations in phrases.items()
}


def translate(language: str, key: str, /, **values: object) -> str:
    """Return the phrase with this key, with `values` filled in."""
    return PHRASES[key][LANGUAGES.index(language)].format(**values)


def translate_code(language: str, section: str, code: str) -> str:
    """Return the phrase for a code such as a status, or else the code, which a newer process may have stored."""
    return translate(language, key) if (key := f"{section}.{code}") in PHRASES else code


def preferred_language(accept_language: str) -> str:
    """Return the supported language that an `Accept-Language` header ranks highest. The default is English."""
    matches = filter(None, map(_PREFERENCE.match, accept_language.lower().split(",")))
    weights = [(match[1], float(match[2] or 1)) for match in matches if match[1] in LANGUAGES]
    return max((each for each in weights if each[1]), key=lambda each: each[1], default=(LANGUAGES[0], 0))[0]
