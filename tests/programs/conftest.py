import pytest

from tests.programs.shop import Shop


@pytest.fixture
def store():
    return Shop()


@pytest.fixture
def open_shop(make, store, state):
    """Each `Reach` has the same state, as another process would."""
    return lambda refund=(), **settings: store.tools(make(code_mode=True, state=state, **settings), **dict(refund))


@pytest.fixture
def reach(open_shop):
    return open_shop()
