"""Finds the tools that a request names outright."""

import re
from collections.abc import Collection

_IDENTIFIER = re.compile(r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]*[A-Za-z0-9_])?")
_JOINED = re.compile(r"\w[_.:/-]+\w")
_CAMEL_CASE = re.compile(r"[a-z0-9][A-Z]")
_AROUND = " \t\r\n`'\"“”‘’「」.。!！?？()（）"


class Mentions:
    """`get_weather` names a tool wherever it stands. `search` is also a word, so only as the whole request."""

    def __init__(self, names: Collection[str]) -> None:
        self._whole = {name.casefold(): name for name in names}
        identifiers = [name for name in names if _JOINED.search(name) or _CAMEL_CASE.search(name)]
        self._exact = {name for name in identifiers if _IDENTIFIER.fullmatch(name)}
        self._any_case = {name.casefold(): name for name in self._exact if _JOINED.search(name)}
        self._unusual = [name for name in identifiers if name not in self._exact]

    def find(self, request: str) -> list[str]:
        found = [self._whole.get(request.strip(_AROUND).casefold())]
        for word in _IDENTIFIER.findall(request):
            found.append(word if word in self._exact else self._any_case.get(word.casefold()))
        for name in self._unusual:
            if name in request and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", request, re.ASCII):
                found.append(name)
        return [name for name in dict.fromkeys(found) if name is not None]
