"""What a form has done, kept for the page that follows it. An address carries only its id, so a link cannot lie."""

import secrets
from collections import deque
from typing import Literal, NamedTuple

Tone = Literal["good", "warn", "bad"]

_KEPT = 100


class Notice(NamedTuple):
    """`phrase` is a key of phrases.toml, which may name the `tool`. `detail` is shown as it is."""

    tone: Tone
    phrase: str
    tool: str = ""
    detail: str = ""


class Notices:
    def __init__(self) -> None:
        self._newest = deque[tuple[str, Notice]](maxlen=_KEPT)

    def keep(self, notice: Notice) -> str:
        self._newest.append((notice_id := secrets.token_hex(6), notice))
        return notice_id

    def find(self, notice_id: str) -> Notice | None:
        return dict(self._newest.copy()).get(notice_id)
