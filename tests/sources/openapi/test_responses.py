"""What becomes of a response, and of none."""

import gzip
import socket
import time
import tracemalloc
from email.utils import formatdate

import pytest

from agent_reach.catalog.returns import return_type
from tests.images import picture, url_of
from tests.sources.openapi.writing import TEXT, fields, one, parameter, ref


@pytest.mark.parametrize(
    ("method", "status", "expected", "attempts"),
    [
        ("get", 400, "invalid", 1),
        ("post", 422, "invalid", 1),
        ("get", 404, "failed", 1),
        ("get", 503, "failed", 2),
        ("put", 500, "failed", 2),
        ("post", 500, "failed", 1),
        ("get", None, "failed", 2),
        ("post", None, "unknown", 1),
        ("post", 504, "unknown", 1),
        ("get", 504, "failed", 2),
    ],
)
def test_a_failure_is_tried_again_only_where_that_is_safe(load, api, method, status, expected, attempts):
    api.answer(status)
    api.answer(status)
    outcome = load(one(method)).call("op")
    assert outcome.status == expected
    assert len(api.seen) == attempts
    assert ("in part" in outcome.text) is (status == 500)


def test_a_write_that_was_never_sent_is_not_in_doubt(load):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        outcome = load(one("post"), {"base_url": f"http://127.0.0.1:{deaf.getsockname()[1]}"}).call("op")
    assert outcome.status == "failed"
    assert "cannot be reached" in outcome.text


def test_a_retry_waits_as_long_as_it_is_asked(load, api):
    api.answer(429, retry_after="1")
    reach, start = load(one()), time.monotonic()
    assert reach.call("op").status == "ok"
    assert len(api.seen) == 2
    assert time.monotonic() - start >= 1


@pytest.mark.parametrize(("method", "status"), [("get", 429), ("post", 503), ("get", 403)])
@pytest.mark.parametrize("as_date", [False, True])
def test_the_next_call_is_not_sent_before_the_pause_is_over(load, api, method, status, as_date):
    api.answer(status, retry_after=formatdate(time.time() + 100, usegmt=True) if as_date else "9" * 400)
    reach = load(one(method, parameters=[parameter("n")]) | {"/other": {"get": {}}})
    assert "pause" in reach.call("op", {"n": 1}).text
    assert "Nothing was sent" in reach.call("op", {"n": 2}).text
    assert reach.call("get_other").status == "ok"
    assert len(api.seen) == 2


@pytest.mark.parametrize(("method", "expected", "advice"), [("get", "failed", "Ask for less"), ("post", "ok", "Done")])
def test_a_response_over_the_limit_is_not_read(load, api, method, expected, advice):
    api.answer(200, "x" * 1000)
    outcome = load(one(method), {"max_response_bytes": 1000}).call("op")
    assert outcome.status == expected
    assert advice in outcome.text
    assert "1,000 bytes" in outcome.text


def test_the_limit_holds_for_what_a_response_unpacks_to(load, api):
    api.answer(200, gzip.compress(bytes(2**20)) * 300, content_encoding="gzip")
    reach = load(one())
    tracemalloc.start()
    try:
        assert "larger than the limit" in reach.call("op").text
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20
    finally:
        tracemalloc.stop()


def test_a_write_whose_response_breaks_off_has_happened(load, api):
    api.answer(201, b"{", content_length="100")
    outcome = load(one("post")).call("op")
    assert outcome.status == "ok"
    assert "broke off" in outcome.text


@pytest.mark.parametrize(
    ("media_type", "body", "value", "text"),
    [
        ("application/problem+json", b'\xef\xbb\xbf{"a": 1}', {"a": 1}, '{"a":1}'),
        ("application/json", b"not json", "not json", "not json"),
        ("application/json", b"[" * 100 + b"]" * 100, "[" * 100 + "]" * 100, "[" * 100 + "]" * 100),
        ("text/plain; charset=gbk", "茶叶".encode("gbk"), "茶叶", "茶叶"),
        ("text/plain; charset=nonsense", b"12", "12", "12"),
        ("application/pdf", b"%PDF-1.4", b"%PDF-1.4", "[application/pdf, 8 bytes]"),
        ("text/plain", b"\x89PNG\0", b"\x89PNG\0", "[text/plain, 5 bytes]"),
    ],
)
def test_a_body_is_data_text_or_only_named(load, api, media_type, body, value, text):
    api.answer(200, body, content_type=media_type)
    outcome = load(one()).call("op")
    assert outcome.value == value
    assert outcome.text == text


def test_an_image_is_kept_for_the_model(load, api):
    api.answer(200, picture(), content_type="application/octet-stream")
    outcome = load(one()).call("op")
    assert (outcome.value, outcome.images) == (picture(), (url_of(picture()),))


def test_an_empty_response_gives_its_status_and_location(load, api):
    api.answer(201, location="/things/7")
    assert load(one("post")).call("op").text == "Done (HTTP 201 Created).\nlocation: /things/7"


def test_a_long_list_is_paged_by_its_items(load, api):
    api.answer(200, [{"id": number} for number in range(5000)])
    outcome = load(one()).call("op")
    assert len(outcome.value) == 5000
    assert "of 5000" in outcome.text


@pytest.mark.parametrize(
    ("media_type", "expected"),
    [("application/json", '{id: string, state?: "on" | "off"}[]'), ("application/xml", "string")],
)
def test_code_mode_shows_the_type_of_the_parsed_response(load, media_type, expected):
    thing = fields("id", id=TEXT, state={"type": "string", "enum": ["on", "off"]})
    content = {media_type: {"schema": {"type": "array", "items": ref("Thing")}}}
    reach = load(one(responses={"200": {"content": content}}), components={"schemas": {"Thing": thing}})
    assert return_type(reach.tools["op"]) == expected
