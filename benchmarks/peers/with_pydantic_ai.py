"""pydantic-ai's local tool search, and its path from a model's call to the function."""

from harness import main, search_all, time_calls
from pydantic_ai import FunctionToolset, RunContext, RunUsage, ToolCallPart, ToolDefinition
from pydantic_ai.models.test import TestModel
from pydantic_ai.tool_manager import ToolManager
from pydantic_ai.toolsets._tool_search import keywords_search


async def prepare(definitions):
    tools = [ToolDefinition(name=d["name"], description=d["description"]) for d in definitions]

    async def search(query):
        return keywords_search(None, [query], tools)[:5]

    return search


async def dispatcher(toolset):
    """Validating and running alone, with the step's tools already resolved."""
    manager = await ToolManager(toolset).for_run_step(RunContext(deps=None, model=TestModel(), usage=RunUsage()))
    return lambda name, arguments: manager.handle_call(ToolCallPart(name, arguments, "id"))


async def stepper(toolset):
    """A step with one call: pydantic-ai resolves its tools anew for each."""
    manager, context = ToolManager(toolset), RunContext(deps=None, model=TestModel(), usage=RunUsage())

    async def call(name, arguments):
        return await (await manager.for_run_step(context)).handle_call(ToolCallPart(name, arguments, "id"))

    return call


main(
    search=lambda folder: search_all(folder, prepare),
    calls=lambda count: time_calls(count, FunctionToolset, stepper),
    dispatch=lambda count: time_calls(count, FunctionToolset, dispatcher),
)
