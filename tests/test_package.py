import ast
import re
from collections import Counter

import griffe
import pytest

import agent_reach
from tests.helpers import ROOT, run_python


def test_the_public_names_are_exactly_these():
    assert set(agent_reach.__all__) == {
        *("Agent", "Context", "Match", "Outcome", "Reach", "ReachConfig", "Reply", "Route", "Status", "Tool"),
        *(
            "ConfigError",
            "DefinitionError",
            "IdempotencyError",
            "ModelError",
            "ReachError",
            "ReachToolError",
            "StateError",
        ),
        *("Change", "Stats", "Example", "Run", "RunStep", "StreamEvent", "Usage", "register", "route_tool"),
        *("Depends", "Event", "Message", "MiddlewareCall", "Model", "ToolCall"),
    }
    assert all(getattr(agent_reach, name).__name__ == name for name in agent_reach.__all__)


def test_calling_a_tool_imports_nothing_heavy():
    loaded = run_python("""
        import sys
        from agent_reach import Agent, register
        register(lambda: 1, name="one")
        assert Agent().reach.call("one").value == 1
        print(*sys.modules)
    """)
    assert not {"numpy", "ctranslate2", "openai", "sqlalchemy", "typer", "mcp", "psycopg"} & set(loaded.split())


@pytest.mark.slow
def test_the_demo_routes_and_calls(encoder):
    output = run_python(
        "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", ROOT / "examples/shop/demo.py"
    )
    for expected in ("internal_stock_api", "get_weather", "invalid:", "refused:", "after approve, ok:"):
        assert expected in output


def test_a_state_in_a_file_imports_nothing_of_postgresql():
    loaded = run_python("""
        import sys
        from agent_reach import Reach, ReachConfig, Tool
        with Reach(ReachConfig(state="state.db"), [Tool("create", handler=lambda: 1, asynchronous=True)]) as reach:
            reach.call("create")
        print(*sys.modules)
    """)
    assert not {"psycopg", "procrastinate"} & set(loaded.split())


def test_the_command_line_imports_no_extra():
    loaded = run_python("import sys, agent_reach.cli.app; print(*sys.modules)")
    assert not {"anthropic", "fastapi", "matplotlib", "mcp", "psycopg", "starlette", "uvicorn"} & set(loaded.split())


def classes_of_the_package():
    modules = [ast.parse(path.read_text("utf-8")) for path in (ROOT / "src").rglob("*.py")]
    return [node for module in modules for node in module.body if isinstance(node, ast.ClassDef)]


def test_no_two_classes_share_a_name():
    counts = Counter(node.name.lstrip("_") for node in classes_of_the_package())
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_public_name_is_in_the_api_reference():
    listed = re.findall(r"^::: agent_reach\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(agent_reach.__all__)


def test_every_public_field_and_setting_has_a_docstring():
    package = griffe.load("agent_reach", search_paths=[ROOT / "src"])
    exported = [package[name] for name in agent_reach.__all__]
    members = [member for each in exported if each.is_class for member in each.members.values()]
    public = [
        member for member in members if not member.name.startswith(("_", "model_config", "settings_customise_sources"))
    ]
    assert [each.path for each in [*exported, *public] if not each.docstring] == []
