import asyncio

import pytest

from tests.helpers import SHOP
from tests.integrations.drivers import LangChain, OpenAIAgents, PydanticAI


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch, _clean_surroundings, server, tmp_path):
    server.takes_options = True
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("REACH_ENCODER", "keywords")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGCHAIN_TRACING_V2", "false")
    # Nothing here speaks TLS, and each new client would read every certificate of the system.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))


@pytest.fixture(autouse=True)
def run():
    """Runs a coroutine on the loop that the frameworks' sync entry points use too, and would leave open."""
    with asyncio.Runner() as runner:
        runner.get_loop()
        yield runner.run


@pytest.fixture(params=[PydanticAI, LangChain, OpenAIAgents], ids=lambda driver: driver.__name__)
def driver(request):
    return request.param


@pytest.fixture
def shop(make):
    return make(SHOP, learning="off")
