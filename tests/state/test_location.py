import pytest

from agent_reach import ConfigError, ReachConfig
from agent_reach.state.location import Location
from tests.helpers import write


@pytest.mark.parametrize(
    "written",
    [
        "postgresql:/reach:Secret@db/reach",
        "postgresql//reach:Secret@db/reach",
        "postgres:db/reach",
        "reach:Secret@db/reach",
        "host=db password=Secret",
        "postgresql://reach:Top@Secret@db/reach",
        "postgresql://reach:12/Secret@db/reach",
        "postgresql://me@corp:Secret@db/reach",
        "postgresql://reach:Secret/reach",
    ],
)
def test_a_mistyped_url_is_no_file_and_is_not_repeated(written, monkeypatch):
    monkeypatch.delenv("REACH_STATE", raising=False)
    write("reach.toml", f'state = "{written}"')
    for state in (written, ReachConfig().state):
        with pytest.raises(ConfigError, match="is not a URL such as") as refused:
            Location.of(state)
        assert "Secret" not in str(refused.value)


@pytest.mark.parametrize(
    "rest",
    [
        "reach:Secret@db/reach",
        "me%40corp:Secret@[::1]:5432,db:5433/reach?sslmode=require",
        "db:5432/reach?password=Secret&user=me@corp",
        "/reach?host=/run/postgresql",
    ],
)
def test_a_url_is_shown_whole_but_for_its_password(rest):
    assert str(Location.of(f"postgres://{rest}")) == f"postgresql://{rest}".replace("Secret", "PASSWORD")


@pytest.mark.parametrize("path", ["postgres/state.db", "me@corp/state.db", r"C:\Users\me@corp\state.db"])
def test_a_path_that_is_a_little_like_a_url_is_a_path(path):
    assert Location.of(path).path is not None


def test_a_printed_command_names_the_state_unless_the_settings_do(monkeypatch):
    location = Location.of(url := "postgresql://reach:Secret@db/reach")
    assert location.options == ["--state", "postgresql://reach:PASSWORD@db/reach"]
    monkeypatch.setenv("REACH_STATE", url)
    assert location.options == []
