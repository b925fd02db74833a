"""GitHub's own description, from the package @octokit/openapi. GitHub itself is never called."""

import json

import jsonschema_rs
import pytest

from agent_reach import Reach, ReachConfig
from agent_reach.catalog.wire import brief_definition, full_definition
from tests.helpers import names
from tests.model_server import check_tools

pytestmark = pytest.mark.real

METHODS = {"get", "head", "post", "put", "patch", "delete"}


@pytest.fixture(scope="module")
def description(node_modules):
    return node_modules / "@octokit" / "openapi" / "generated" / "api.github.com.json"


@pytest.fixture(scope="module")
def github(description, cache_dir, encoder):
    with Reach(ReachConfig(cache_dir=cache_dir), [description]) as reach:
        yield reach


def test_every_operation_is_a_tool(github, description):
    paths = json.loads(description.read_text("utf-8"))["paths"]
    assert len(github.tools) == sum(len(entry.keys() & METHODS) for entry in paths.values()) > 1000
    assert [github.tools[name].risk for name in ("repos_get", "issues_create", "repos_delete")] == [
        "low",
        "medium",
        "high",
    ]
    assert github.tools["issues_create"].parameters["required"] == ["owner", "repo", "title"]


@pytest.mark.parametrize("definition", [full_definition, brief_definition])
def test_providers_accept_every_tool(github, definition):
    functions = [definition(tool)["function"] for tool in github.tools.values()]
    check_tools([(function["name"], function["parameters"]) for function in functions])
    assert all(0 < len(function["description"]) <= 1024 for function in functions)


def test_every_schema_stands_alone(github):
    validators = {
        name: jsonschema_rs.validator_for(tool.parameters, offline=True) for name, tool in github.tools.items()
    }
    assert validators["issues_create"].is_valid({"owner": "o", "repo": "r", "title": "t", "milestone": None})
    assert not validators["issues_create"].is_valid({"owner": "o", "repo": "r", "title": "t", "labels": 1})


def test_requests_are_routed_within_the_budget(github):
    """It shows that routing works at this size, and not how well: the first and last are not among the five shown."""
    wanted = {
        "Open an issue about the login bug": "issues_create",
        "Merge pull request 42": "pulls_merge",
        "What is the latest release of this repository?": "repos_get_latest_release",
        "Cancel the workflow run that is stuck": "actions_cancel_workflow_run",
        "Who follows the user octocat?": "users_list_followers_for_user",
    }
    for request, name in wanted.items():
        route = github.route(request)
        assert route.tools
        assert route.tokens <= github.config.context_budget_tokens
        assert name in names(github.search(request, k=10))
