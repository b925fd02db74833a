import os
import sys
from contextlib import ExitStack

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sqlalchemy import event, inspect

from agent_reach import Agent, Reach, ReachConfig
from agent_reach.catalog.registry import default_registry
from agent_reach.config import DEFAULT_ENCODER
from agent_reach.routing.encoders.download import prepared_model
from agent_reach.state import migrations
from tests.helpers import SHOP
from tests.model_server import ModelServer
from tests.workers import working


def pytest_addoption(parser):
    parser.addoption("--postgres", action="store_true", help="Keep every test's state in a PostgreSQL database.")


@pytest.fixture(scope="session")
def cluster():
    from tests.postgres_server import Cluster

    with Cluster(fsync=False) as running:
        yield running


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    """One for all the workers of a run, so that the model is converted once."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"


@pytest.fixture(scope="session")
def encoder(cache_dir):
    """The real model. If it cannot be had, tests fail here and do not quietly run on keywords."""
    return prepared_model(DEFAULT_ENCODER, cache_dir)


@pytest.fixture(scope="session", autouse=True)
def _quick_new_states():
    """Thousands of tests make a new SQLite state. Alembic migrates the first, and the others run its statements."""
    upgrade, statements = migrations.upgrade, []

    def upgrade_quickly(connection):
        if connection.dialect.name != "sqlite" or inspect(connection).get_table_names():
            upgrade(connection)
        elif statements:
            for statement, parameters in statements:
                connection.exec_driver_sql(statement, parameters)
        else:
            made = []
            event.listen(connection, "after_cursor_execute", lambda *run: made.append(run[2:4]))
            upgrade(connection)
            statements[:] = made

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(migrations, "upgrade", upgrade_quickly)
        yield


@pytest.fixture(autouse=True)
def _clean_surroundings(monkeypatch, tmp_path, cache_dir):
    for variable in [
        name
        for name in os.environ
        if name.startswith(("REACH_", "OPENAI_", "ANTHROPIC_", "AZURE_OPENAI_")) or name.endswith("_API_KEY")
    ]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("REACH_CACHE_DIR", str(cache_dir))
    monkeypatch.setenv("SHOP_DB", str(tmp_path / "shop.db"))
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", "keyring.backends.fail.Keyring")  # never this machine's own
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    default_registry.__init__()


@pytest.fixture(autouse=True)
def state(request, monkeypatch, _clean_surroundings):
    """A state that outlives a `Reach`. With --postgres it is also the default, in place of the memory."""
    if not request.config.getoption("--postgres"):
        yield "state.db"
        return
    cluster = request.getfixturevalue("cluster")
    monkeypatch.setenv("REACH_STATE", url := cluster.new_database())
    yield url
    cluster.drop(url)


@pytest.fixture
def with_worker(closing):
    """On PostgreSQL, a `Reach` gets a worker when it starts its first job."""

    def with_worker(reach):
        def hand_over(*arguments):
            del reach.engine.jobs._start_on_worker
            closing(working(reach))
            return reach.engine.jobs._start_on_worker(*arguments)

        reach.engine.jobs._start_on_worker = hand_over
        return reach

    return with_worker


@pytest.fixture
def closing():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def make(closing, with_worker):
    """A `Reach` with these tools and settings, which does not wait between retries."""
    return lambda *tools, **settings: with_worker(closing(Reach(ReachConfig(**{"retry_delay": 0} | settings), tools)))


@pytest.fixture
def shop(make, encoder):
    return make(SHOP)


@pytest.fixture
def spans(monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # it can be set only once in a process
    return exporter.get_finished_spans


@pytest.fixture
def server(closing):
    return closing(ModelServer())


@pytest.fixture
def make_agent(closing, with_worker, server, encoder):
    """An `Agent` that reaches `server` through the real SDK."""

    def make_agent(*tools, **settings):
        agent = closing(Agent(ReachConfig(**{"base_url": server.url, "retry_delay": 0} | settings), tools))
        with_worker(agent.reach)
        return agent

    return make_agent
