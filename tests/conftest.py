import os
import sys
from contextlib import ExitStack

import pytest

from agent_reach import Agent, Reach, ReachConfig
from agent_reach.catalog.registry import default_registry
from agent_reach.config import DEFAULT_ENCODER
from agent_reach.routing.encoders.download import prepared_model
from tests.helpers import SHOP
from tests.model_server import ModelServer


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    """One for all the workers of a run, so that the model is converted once."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"


@pytest.fixture(scope="session")
def encoder(cache_dir):
    """The real model. If it cannot be had, tests fail here and do not quietly run on keywords."""
    return prepared_model(DEFAULT_ENCODER, cache_dir)


@pytest.fixture(autouse=True)
def _clean_surroundings(monkeypatch, tmp_path, cache_dir):
    for variable in [
        name for name in os.environ if name.startswith(("REACH_", "OPENAI_", "ANTHROPIC_")) or name.endswith("_API_KEY")
    ]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("REACH_CACHE_DIR", str(cache_dir))
    monkeypatch.setenv("SHOP_DB", str(tmp_path / "shop.db"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    default_registry.__init__()


@pytest.fixture
def closing():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def make(closing):
    """A `Reach` with these tools and settings, which does not wait between retries."""
    return lambda *tools, **settings: closing(Reach(ReachConfig(**{"retry_delay": 0} | settings), tools))


@pytest.fixture
def shop(make, encoder):
    return make(SHOP)


@pytest.fixture
def server(closing):
    return closing(ModelServer())


@pytest.fixture
def make_agent(closing, server, encoder):
    """An `Agent` that reaches `server` through the real SDK."""

    def make_agent(*tools, **settings):
        return closing(Agent(ReachConfig(**{"base_url": server.url, "retry_delay": 0} | settings), tools))

    return make_agent
