import json

import pytest

from tests.helpers import write
from tests.sources.openapi.servers import Recorder
from tests.sources.openapi.writing import document


@pytest.fixture(autouse=True)
def _no_certificate_bundle(monkeypatch, tmp_path):
    """Each new client would take a tenth of a second to read it, and these servers speak plain HTTP."""
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))


@pytest.fixture
def api(closing):
    return closing(Recorder())


@pytest.fixture
def other_host(closing):
    return closing(Recorder())


@pytest.fixture
def load(make, api):
    """A `Reach` with a document of these paths, whose server is `api`."""

    def load(paths, options=None, settings=None, **rest):
        reach = make(**settings or {})
        written = document(paths, **{"servers": [{"url": api.url}]} | rest)
        reach.load(write("api.json", json.dumps(written)), **options or {})
        return reach

    return load
