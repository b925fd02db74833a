"""What the console's tests share: its pages, a reader for them, and tools to miss."""

import html
import re

from agent_reach import Tool

PAGES = [f"/console{page}" for page in ("", "/playground", "/traces", "/misses", "/approvals", "/tools")]
TOOLS = [
    Tool("get_parcel", "Track a parcel in the post.", handler=lambda: "on its way"),
    Tool("get_weather", "Forecast rain and wind.", handler=lambda: "dry"),
    Tool("get_stock", "Count units in the warehouse.", handler=lambda: 7),
]


def words(response):
    """What a page says, without its markup."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def link_to(response, label):
    """The address of a page's first link with this text."""
    return html.unescape(re.search(rf'href="([^"]*)"[^>]*>{label}</a>', response.text)[1])


def miss(reach, request, tool, **caller):
    caller = {"conversation": "c"} | caller
    assert tool not in [shown.name for shown in reach.route(request, **caller).tools]
    reach.call(tool, **caller)
