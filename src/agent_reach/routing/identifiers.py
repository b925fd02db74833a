"""Finds the ids that a tool requires and returns, and tells whether a text gives the value of one."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agent_reach.catalog.definitions import object_root
from agent_reach.catalog.risk import nouns_of
from agent_reach.catalog.schema import fields_of
from agent_reach.catalog.tool import Tool
from agent_reach.stemming import stem
from agent_reach.text import HAN, has_chinese, split_words

_ID_WORDS = "ids?|no|num|number|code|key|uuid|guid|ref|sn|slug"
_ID_NAME = re.compile(rf"(?:(.*) )?(?:{_ID_WORDS})|(\w{{3,}})id|(sku|[a-z]id)s?|(.+?) ?(?:编号|编码|号|码)")
# A short description that calls its parameter an id, such as "Deploy id" or "住院号".
_ID_LABEL = re.compile(rf"(?:the |an? )?(\w+(?: \w+)?)(?:'s)? (?:{_ID_WORDS})\b|([{HAN}]{{2,6}}?) ?(?:id|编号|编码|号)")
# People know these by heart, so no tool has to look them up.
_WELL_KNOWN = re.compile("page|phone|mobil|zip|postal|countri|languag|currenc|api|idempot|verif|手机|电话|身份证|验证")

_VALUE = re.compile(r"#?[a-z0-9]+(?:[-_][a-z0-9]+)*")
_ID_LABEL_BEFORE_VALUE = re.compile(r"(?:\b(?:id|no|number|code|ref)|_id|号|码|#)(?:[\s.:=#]|is|是|为)*$")
_NO_ID = re.compile(r"1[3-9]\d{9}|\d{4}-\d\d?(?:-\d\d?)?|\d+[a-z]{1,4}")  # a mobile number, a date, a quantity
_CODE = re.compile(r"(?:[a-z]{1,4}|[a-z]+[-_][a-z_-]*)\d[\w-]*|[a-z]{1,4}_\w+|\d{6,}|[0-9a-f-]{16,}")
# The words before the last digits of a card, a telephone number and a number plate.
_SOMETHING_ELSE = re.compile(
    r"(?:尾号|电话|手机号?|车牌号?|\b(?:phone|tel|mobile|plate)(?: number)?)(?:[\s:]|is|to|是|为|改成|换成)*$"
    r"|[京津沪渝冀豫辽湘皖鲁苏浙赣鄂桂甘晋陕闽粤川琼]$"
)
# A capitalised word inside a sentence, or as its subject; or a common Chinese surname that is seldom anything else.
_NAME = re.compile(
    r"(?<=[a-z,] )[A-Z][a-z]+|^(?!(?:He|She|It|Who|What|How|When|Where|That|This)\b)[A-Z][a-z]+(?='s| [a-z]+(?:s|ed)\b)"
    rf"|(?:[王李刘陈杨赵吴孙朱胡郭林罗郑梁宋韩冯邓曹彭肖蒋袁蔡潘杜魏徐]|(?<![一两三几这那哪发开纸\d])张)[{HAN}]"
)
_UNIT = re.compile(r"\s*(?:元|块|万|个|件|分|dollars|usd|rmb|points)")
_LOOKED_BACK = 24  # characters before a value, where its label may stand


class Identifier(NamedTuple):
    """A required parameter that holds an id.

    `nouns` say what it is the id of: `member` for `member_id`, and `会员` if it is described as 会员编号.
    `samples` are the values that its definition gives as examples.
    """

    parameter: str
    nouns: frozenset[str]
    samples: tuple[str, ...]


class Value(NamedTuple):
    """A word with a digit in it, and the text just `before` it. With `is_id`, it looks like an id or is called one."""

    text: str
    before: str
    is_id: bool


def words_of(name: str) -> list[str]:
    """The stems of the words in a name."""
    return [stem(word.lower()) for word in split_words(name)]


def subject_of(tool: Tool) -> list[str]:
    """The stems in a tool's name, without its source and its verbs."""
    return [stem(word) for word in nouns_of(tool.name)]


def required_ids(tool: Tool) -> list[Identifier]:
    """The ids without which the tool cannot be called."""
    root = object_root(tool.parameters)
    found = []
    for name in root.get("required", ()):
        schema = declared if isinstance(declared := root["properties"].get(name), dict) else {}
        description = _normalised(str(schema.get("description", "")))
        named, label = _noun_in(name), _ID_LABEL.match(description)
        if (named is None and label is None) or schema.keys() & {"enum", "const", "default"}:
            continue
        described = words_of(label[1] or label[2])[-1:] if label else []
        nouns = {noun for noun in [named, *described] if noun} or _nouns_around(name, tool)
        if named is None:  # such as `zyh`, described as 住院号: other tools may know it by that name alone
            nouns.add(name.lower())
        samples = values_in(" ".join([description, *map(str, schema.get("examples", ()))]))
        if not any(map(_WELL_KNOWN.match, nouns)):
            found.append(Identifier(name, frozenset(nouns), tuple(each.text for each in samples if each.is_id)))
    return found


def returned_ids(tool: Tool) -> set[str]:
    """The nouns whose ids are in the tool's output. An id that says nothing of what it belongs to gives ""."""
    nouns = set()
    for field in fields_of(tool.output_schema or {}, levels=3):
        if (noun := _noun_in(field.name)) is not None:
            nouns |= {noun} if noun else {"", *words_of(field.owner)}
    return nouns


def values_in(text: str) -> list[Value]:
    """The words of a text that could be the value of an id."""
    text = _normalised(text)
    values = []
    for match in _VALUE.finditer(text):
        word, before = match[0], text[max(0, match.start() - _LOOKED_BACK) : match.start()]
        if not (digits := sum(map(str.isdigit, word))) or _NO_ID.fullmatch(word) or _UNIT.match(text, match.end()):
            continue
        is_labelled = bool(_ID_LABEL_BEFORE_VALUE.search(f"{before}#" if word.startswith("#") else before))
        is_id = (is_labelled or (digits >= 3 and bool(_CODE.fullmatch(word)))) and not _SOMETHING_ELSE.search(before)
        values.append(Value(word.lstrip("#"), before, is_id))
    return values


def names_in(text: str) -> list[str]:
    """The words of a text that are probably the name of a person or a thing."""
    return _NAME.findall(text)


def is_value_of(value: Value, identifier: Identifier) -> bool:
    """Whether something ties the value to this id: the look of its samples, the word before it, or its prefix."""
    if any(_look_alike(value.text, sample) for sample in identifier.samples):
        return True
    label = "".join(words_of(_ID_LABEL_BEFORE_VALUE.sub("", value.before))[-1:])
    if any(has_chinese(noun) and noun in label[-len(noun) - 1 :] for noun in identifier.nouns):
        return True
    if label in identifier.nouns and (value.is_id or len(value.text) > 3):  # but not "order 3 pizzas"
        return True
    prefix = re.split("[^a-z]", value.text)[0]
    is_code = value.is_id or len(value.text) > len(prefix) + 1
    return is_code and any(_abbreviates(prefix, noun) or prefix[-1:] == noun[0] for noun in identifier.nouns)


def same_nouns(noun: str, others: Iterable[str]) -> Iterator[str]:
    """Those of `others` that are `noun` in a longer or a shorter form, as `appt` and `appoint` are."""
    for other in others:
        short, long = sorted((noun, other), key=len)
        if short == long or (len(short) >= 3 and len(long) >= len(short) + 2 and _abbreviates(short, long)):
            yield other


def _abbreviates(short: str, long: str) -> bool:
    letters = iter(long)
    return short[:1] == long[:1] and all(letter in letters for letter in short)


def _look_alike(value: str, sample: str) -> bool:
    shapes = {re.sub(r"\d+", "0", re.sub("[a-z]", "a", text)) for text in (value, sample)}
    return len(shapes) == 1 and abs(len(value) - len(sample)) <= 1


def _noun_in(name: str) -> str | None:
    """`member` for `memberId`, "" for a bare `id`, and None for a name that is no id's."""
    if (match := _ID_NAME.fullmatch(" ".join(split_words(name)).lower())) is None:
        return None
    noun = "".join(words_of(next(filter(None, match.groups()), ""))[-1:])
    return "user" if noun == "uid" else noun


def _nouns_around(parameter: str, tool: Tool) -> set[str]:
    """What a bare `id` belongs to: the step before it in an HTTP path, or else the subject of the tool's name."""
    path = tool.handler.path if tool.handler else ""
    if step := re.search(rf"([^/{{}}]+)/\{{{re.escape(parameter)}\}}", path):
        return set(words_of(step[1])[-1:])
    return set(subject_of(tool)[:1])


def _normalised(text: str) -> str:
    return unicodedata.normalize("NFKC", text).lower()
