"""FastMCP's BM25 search, as its search tool runs it."""

from fastmcp.server.transforms.search import BM25SearchTransform
from fastmcp.tools import Tool
from harness import main, search_all


async def prepare(definitions):
    tools = [Tool(name=d["name"], description=d["description"], parameters=d["parameters"]) for d in definitions]
    transform = BM25SearchTransform(max_results=5)

    async def search(query):
        return [tool.name for tool in await transform._search(tools, query)]

    return search


main(search=lambda folder: search_all(folder, prepare))
