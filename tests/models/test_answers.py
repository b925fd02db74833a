"""The ways in which compatible servers and their models mangle an answer."""

import json

import pytest

from tests.helpers import echo
from tests.model_server import calls, event_stream

pytestmark = pytest.mark.parametrize("provider", ["openai"])

STOCK = echo({"sku": {"type": "string"}, "n": {"type": "integer"}}, ["sku"], name="stock")
CALL = '{"name": "stock", "arguments": {"sku": "0042", "n": 2}}'
MARKUP = {
    "qwen": "<think>Look.</think>\n<tool_call>\n<function=stock>\n<parameter=sku>\n0042\n</parameter>\n"
    "<parameter=n>\n2\n</parameter>\n</function>\n</tool_call>",
    "hermes": f"<tool_call>\n{CALL}\n</tool_call>",
    "mistral": f"[TOOL_CALLS][{CALL}]",
    "mistral, newer": '[TOOL_CALLS]stock[ARGS]{"sku": "0042", "n": 2}',
    "llama": "<|python_tag|>" + CALL.replace("arguments", "parameters"),
    "bare": CALL,
    "glm": "<tool_call>stock<arg_key>sku</arg_key><arg_value>0042</arg_value>"
    "<arg_key>n</arg_key><arg_value>2</arg_value></tool_call>",
    "deepseek": '<｜DSML｜function_calls><｜DSML｜invoke name="stock"><｜DSML｜parameter name="sku" string="true">0042'
    '</｜DSML｜parameter><｜DSML｜parameter name="n">2</｜DSML｜parameter></｜DSML｜invoke></｜DSML｜function_calls>',
}


def finishing(reason, **message):
    return 200, {"choices": [{"finish_reason": reason, "message": message}]}


def streamed(*parts, reason="tool_calls"):
    chunks = [{"choices": [{"delta": {"tool_calls": [part]}}]} for part in parts]
    return event_stream([*chunks, {"choices": [{"delta": {}, "finish_reason": reason}]}])


def part(arguments, name="stock", **fields):
    return {"function": {"name": name, "arguments": arguments}} | fields


def test_arguments_as_an_object_and_missing_or_repeated_ids(make_agent, server):
    ids = [{}, {"id": None}, {"id": ""}, {"id": "same"}, {"id": "same"}]
    made = [part({"sku": str(number)}, **fields) for number, fields in enumerate(ids)]
    server.script = [made, [part({"sku": "5"}, id="same")], "Done."]
    assert [outcome.value["sku"] for outcome in make_agent(STOCK).chat("go").calls] == list("012345")
    assert [json.loads(text)["sku"] for text in server.texts("tool")] == list("012345")


@pytest.mark.parametrize("markup", MARKUP.values(), ids=MARKUP)
def test_a_call_left_in_the_text_is_run_and_never_shown(make_agent, server, markup):
    server.script = [markup, "Done."]
    *events, last = make_agent(STOCK).stream("go")
    assert [outcome.value for outcome in last.reply.calls] == [{"sku": "0042", "n": 2}]
    assert "".join(map(str, events)) == "Done."


@pytest.mark.parametrize(
    "text",
    [
        f"<tool_call>{CALL[:-8]}",
        "<tool_call><function=stock><parameter=sku>0042</parameter>",
        f"<tool_call>{CALL.replace('stock', 'hidden')}</tool_call>",
    ],
)
def test_a_call_in_the_text_that_is_not_whole_or_not_offered_is_not_run(make_agent, server, say, text):
    server.script = [text, "Sorry."]
    assert [outcome.status for outcome in say(make_agent(STOCK), "go").calls] == ["invalid"]


@pytest.mark.parametrize("text", [f"Like so:\n```\n<tool_call>{CALL}</tool_call>\n```", "a <b and [c]", '{"sku": 1}'])
def test_text_that_only_looks_like_a_call_is_the_answer(make_agent, server, text):
    server.script = [text]
    *events, last = make_agent(STOCK).stream("go")
    assert ("".join(map(str, events)), last.reply.text, last.reply.calls) == (text, text, [])


@pytest.mark.parametrize(
    "response",
    [
        finishing("length", tool_calls=[calls("stock", '{"sku":"reports/20')]),
        finishing("tool_calls", tool_calls=[calls("stock", '{"sku":"reports/20')]),
        finishing("length", tool_calls=[calls("stock", '{"sku":"reports/20"}')]),
        streamed(part('{"sku":"reports/20'), reason=None),
    ],
    ids=["length", "relabelled", "closed by the server", "stream that stops"],
)
def test_a_call_that_was_cut_off_is_not_run(make_agent, server, response):
    server.script = [response, "Sorry."]
    (outcome,) = list(make_agent(STOCK).stream("go"))[-1].reply.calls
    assert (outcome.status, "cut off" in server.texts("tool")[0]) == ("invalid", True)


@pytest.mark.parametrize(
    "parts",
    [
        [part('{"sku":"A"}', id="1", index=0), part('{"sku":"B"}', id="2", index=0)],
        [part('{"sku":"A"}', id="", index=0), part('{"sku":"B"}', id="", index=0)],
        [part('{"sku":', id="1"), part('"A"}', None), part('{"sku":"B"}', None)],
        [part('{"sku":', index=0), part('{"sku":', index=1), part('"A"}', None, index=0), part('"B"}', None, index=1)],
        [part("{}", id="1", index=0), part('{"sku":"A"}', None, index=0), part({"sku": "B"}, id="2", index=1)],
    ],
    ids=["one index", "no ids", "glued", "interleaved", "placeholder"],
)
def test_streamed_calls_are_told_apart(make_agent, server, parts):
    server.script = [streamed(*parts), "Done."]
    assert [outcome.value["sku"] for outcome in list(make_agent(STOCK).stream("go"))[-1].reply.calls] == ["A", "B"]


def test_a_model_with_no_tool_calling_is_driven_by_json(make_agent, server, say):
    refusal = 400, {"error": {"message": "this model does not support tools"}}
    wrong, right = ({"tool": "stock", "arguments": arguments} for arguments in ({}, {"sku": "K2"}))
    server.script = [refusal, *map(json.dumps, [wrong, right, {"answer": 'It is "there".'}])]
    reply = say(make_agent(STOCK), "go")
    assert (reply.text, [outcome.status for outcome in reply.calls]) == ('It is "there".', ["invalid", "ok"])
    last = server.requests[-1]
    assert ("tools" in last, last["response_format"]["type"], server.texts("tool")) == (False, "json_schema", [])


def test_a_server_that_takes_no_schema_gets_the_next_best(make_agent, server):
    def only_plain(request):
        return (400, {"error": "unknown field"}) if "response_format" in request else "Just words."

    server.script = [only_plain]
    assert make_agent(STOCK, tool_calling="json").chat("go").text == "Just words."
