"""Ratel's default search, and its hybrid search with the encoder in a given folder."""

from functools import partial

from harness import main, search_all
from ratel_ai import ExecutableTool, ToolCatalog


async def prepare(definitions, **options):
    catalog = ToolCatalog(**options)
    await catalog.register(
        ExecutableTool(d["name"], d["name"], d["description"], d["parameters"], execute=lambda _: None)
        for d in definitions
    )

    async def search(query):
        hits = await catalog.search_async(query, 5) if options else catalog.search(query, 5)
        return [hit.tool_id for hit in hits]

    return search


def hybrid(folder, encoder):
    return search_all(folder, partial(prepare, method="hybrid", embedding={"local": encoder, "pooling": "mean"}))


main(search=lambda folder: search_all(folder, prepare), hybrid=hybrid)
