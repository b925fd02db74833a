import re

import pytest

from agent_reach import Context
from agent_reach.server.auth import Principal
from agent_reach.server.mcp import mcp_server
from tests.gateways import answering, talk
from tests.helpers import echo
from tests.mcp_servers import Scripted, config

TEXT = "".join(f"row {number}\r\n" for number in range(900))


@pytest.fixture
def gateway(make):
    def gateway(text=TEXT, **settings):
        sent = {"content": [{"type": "text", "text": text}], "structuredContent": {"content": text}}
        reach = make(config(s=Scripted(result=sent)), echo({"text": {"type": "string"}}, risk="high"), **settings)
        return mcp_server(reach, lambda _: Principal(Context(), "owner"))

    return gateway


@pytest.mark.parametrize("settings", [{}, {"direct": True, "max_output_tokens": 3000}], ids=["routed", "direct"])
def test_a_result_is_passed_on_and_the_approver_sees_it(gateway, settings):
    async def conversation(client):
        reference = re.search(r"@reach-result:\w+", (await client.call_tool("s__a")).content[-1].text)[0]
        return await client.call_tool("echo", {"text": reference})

    asked = []
    result = talk(gateway(**settings), conversation, elicitation_callback=answering("accept", asked))
    assert (result.is_error, r"row 899\r\n" in asked[0]) == (False, True)


def test_a_stored_result_that_fits_a_page_is_sent_unchanged_and_can_be_searched(gateway):
    async def conversation(client):
        first = await client.call_tool("s__a")
        result_id = re.search(r"r_\w+", first.content[1].text)[0]
        return first, await client.call_tool("read_result", {"result_id": result_id, "search": "row 899"})

    first, found = talk(gateway(), conversation)
    assert (first.content[0].text, first.structured_content) == (TEXT, {"content": TEXT})
    assert "900: row 899" in found.content[0].text


@pytest.mark.parametrize(("text", "settings"), [("short", {}), (TEXT, {"direct": True})], ids=["short", "direct"])
def test_nothing_is_added_to_a_short_result_or_in_direct_mode(gateway, text, settings):
    result = talk(gateway(text, **settings), lambda client: client.call_tool("s__a"))
    assert [block.text for block in result.content] == [text]
