"""`reach tools`."""

from typing import Any

from agent_reach.catalog.tokens import TokenCounter, compact_json, count_tokens
from agent_reach.catalog.tool import Tool
from agent_reach.catalog.wire import first_sentence, full_definition
from agent_reach.cli.options import AsJson, ToolFiles, opened
from agent_reach.cli.output import counted, print_json, print_table, say


def tools(tools: ToolFiles = None, as_json: AsJson = False) -> None:
    """List the tools, with their risk and what each costs to show."""
    with opened(tools) as reach:
        count = reach.config.token_counter or count_tokens
        listed = [_data(tool, count) for family in reach._catalog.snapshot().families.values() for tool in family]
    if as_json:
        print_json(listed)
        return
    rows = [
        [
            tool["name"] + (f"@{tool['version']}" if tool["version"] else ""),
            tool["risk"] + " (inferred)" * tool["risk_inferred"],
            str(tool["tokens"]),
            first_sentence(tool["description"]),
        ]
        for tool in listed
    ]
    print_table(["Tool", "Risk", ">Tokens", "Description"], rows)
    say(f"\n{counted(len(listed), 'tool')}, {sum(tool['tokens'] for tool in listed):,} tokens.")


def _data(tool: Tool, count: TokenCounter) -> dict[str, Any]:
    fields = ("name", "version", "description", "parameters", "risk", "risk_inferred", "priority")
    tokens = count(compact_json(full_definition(tool))) + 1
    return {field: getattr(tool, field) for field in fields} | {"scopes": sorted(tool.scopes), "tokens": tokens}
