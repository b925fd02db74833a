"""`make test-real` installs what these tests need into this folder."""

import os
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def node_modules():
    folder = Path(os.environ.get("NODE_MODULES", HERE / "node_modules"))
    assert folder.is_dir(), "Run these with: make test-real"
    return folder
