"""Which words of a request a tool's texts have, and which they lack."""

import re
import unicodedata

from agent_reach.catalog.tool import Tool
from agent_reach.catalog.words import has_chinese, split_words
from agent_reach.routing.keywords import terms
from agent_reach.routing.texts import texts_of

MAX_WORDS = 20

# Chinese has no spaces, so a run is parted at the words that only ask, point or join.
_BETWEEN_CHINESE_WORDS = re.compile(
    "帮我|帮忙|麻烦|请问|一下|看看|什么|怎么样|怎么|多少|有没有|是不是|能不能|要不要|可以|现在|还有|[我你他她它]们?|[这那哪][个些里]?"
    "|[的了吗呢吧啊呀么把给请是和或都也就很]"
)
_LONGEST_CHINESE_WORD = 4


def matched_words(request: str, tool: Tool) -> list[str]:
    """As they were typed. Chinese gives the pairs of characters that match, joined where they overlap."""
    known = set(terms(texts_of(tool).everything))
    found = []
    for word in _words(request):
        if not has_chinese(word):
            found += [word] * bool(known.intersection(terms(word)))
            continue
        is_kept = [
            any(word[at : at + 2] in known for at in (i - 1, i) if 0 <= at < len(word) - 1) for i in range(len(word))
        ]
        found += "".join(c if kept else " " for c, kept in zip(word, is_kept, strict=True)).split()
    return list(dict.fromkeys(found))


def lacking_words(request: str, tools: list[Tool]) -> list[str]:
    """Those that none of `tools` has, and that could describe one, which numbers and ids cannot."""
    known = {term for tool in tools for term in terms(texts_of(tool).everything)}
    found = []
    for word in _words(request):
        if has_chinese(word):
            pieces = [piece for run in _BETWEEN_CHINESE_WORDS.split(word) for piece in _pieces(run)]
            found += [piece for piece in pieces if len(piece) > 1 and not known.issuperset(terms(piece))]
        elif word.isalpha() and 2 < len(word) < 30 and not known.issuperset(terms(word)):
            found.append(word.lower())
    return list(dict.fromkeys(found))[:MAX_WORDS]


def _words(text: str) -> list[str]:
    return split_words(unicodedata.normalize("NFKC", text))


def _pieces(run: str) -> list[str]:
    """Most Chinese words have two characters, so a long run is cut at even places."""
    return (
        [run[at : at + _LONGEST_CHINESE_WORD] for at in range(0, len(run), _LONGEST_CHINESE_WORD)]
        if len(run) > 6
        else [run]
    )
