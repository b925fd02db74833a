import re
from pathlib import Path
from string import Formatter

import pytest

from agent_reach import Status
from agent_reach.server import console as package
from agent_reach.server.console.i18n import PHRASES, preferred_language
from agent_reach.text import has_chinese
from tests.console.reading import PAGES, TOOLS, words

SOURCES = "".join(
    file.read_text("utf-8") for kind in ("py", "html") for file in Path(package.__path__[0]).rglob(f"*.{kind}")
)


def test_the_link_sets_a_cookie_that_is_not_the_token_and_leaves_the_address(console):
    client = console()
    for scheme in ("http", "https"):
        answer = client.get(f"{scheme}://localhost/console/login?token=owners", follow_redirects=False)
        value, *flags = answer.headers["set-cookie"].split("; ")
        assert answer.status_code == 303
        assert answer.headers["location"] == "/console"
        assert "owners" not in value
        assert set(flags) == {"HttpOnly", "Path=/console", "SameSite=lax", *["Secure"] * (scheme == "https")}


def test_after_signing_out_every_page_asks_for_a_token(console):
    client = console()
    client.post("/console/logout")
    for answer in [*map(client.get, PAGES), client.get("/console/login?token=mistaken")]:
        assert answer.status_code == 401
        assert 'name="token"' in answer.text
        assert "mistaken" not in answer.text
    assert client.get("/console/static/console.css").headers["content-type"].startswith("text/css")
    assert client.post("/console/login", data={"token": "wrong"}).status_code == 401
    assert client.post("/console/login", data={"token": " owners\n"}).url.path == "/console"


def test_every_page_is_confined_and_none_is_in_the_api_document(console):
    client = console(*TOOLS)
    for answer in map(client.get, [*PAGES, "/console/nowhere", "/console?since=x"]):
        assert {"default-src 'none'", "frame-ancestors 'none'"} < set(
            answer.headers["content-security-policy"].split("; ")
        )
        assert answer.headers["cache-control"] == "no-store"
        assert answer.headers["x-content-type-options"] == "nosniff"
        assert not re.search(r'<script|="(https?:)?//', answer.text)
    paths = client.get("/openapi.json", headers={"Authorization": "Bearer owners"}).json()["paths"]
    assert not [path for path in paths if path == "/" or "console" in path]


def test_an_odd_address_gets_a_page(console):
    client = console(*TOOLS)
    expected = {
        "/": 200,
        "/tools?page=-3&q=%00%ff": 200,
        f"/traces?page={10**30}": 200,
        "/traces/one?user=%00&before=1e300": 200,
        "/playground?q=%00&budget=1": 200,
        "/traces/one?before=nan": 422,
        "/playground?q=a&budget=0": 422,
        "/misses/export?form=xls": 422,
        "/tools/one?name=nothing": 404,
        "/static/common.toml": 404,
        "/misses/teach": 404,
    }
    answers = {address: client.get(f"/console{address}") for address in expected}
    assert {address: answer.status_code for address, answer in answers.items()} == expected
    assert all("<h1>" in answer.text for answer in answers.values())


@pytest.mark.parametrize(
    ("header", "language"),
    [
        ("zh-CN,zh;q=0.9,en;q=0.8", "zh"),
        ("en-GB,zh", "en"),
        ("fr,en;q=0.1, zh-TW;q=0.5", "zh"),
        ("zh;q=0", "en"),
        (";,", "en"),
    ],
)
def test_the_language_is_the_browsers(header, language):
    assert preferred_language(header) == language


def test_a_chosen_language_is_remembered(console):
    client = console()
    client.headers["Accept-Language"] = "zh-CN"
    assert all("概览" in words(client.get(page)) for page in PAGES)
    client.get("/console/tools?lang=en")
    assert "Nothing is waiting" in words(client.get("/console/approvals"))


def test_both_languages_have_every_phrase_with_the_same_blanks():
    for key, (english, chinese) in PHRASES.items():
        blanks = [{name for _, name, _, _ in Formatter().parse(each) if name} for each in (english, chinese)]
        assert blanks[0] == blanks[1], key
        assert english, key
        assert has_chinese(chinese) or key in ("figure.p95_ms", "tools.schema"), key


def test_every_phrase_that_is_named_exists():
    sections = "|".join({key.partition(".")[0] for key in PHRASES})
    named = set(re.findall(rf"""["']((?:{sections})\.(?!html)\w+)["']""", SOURCES))
    assert len(named) > 100
    assert named | {f"status.{status}" for status in Status} <= PHRASES.keys()
