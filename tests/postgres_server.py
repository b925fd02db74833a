"""A PostgreSQL server of the tests' own, on loopback, which they may stop and start."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing
from itertools import count
from pathlib import Path

import psycopg

from agent_reach.state.location import Location
from agent_reach.state.postgres.database import Postgres

PASSWORD = "open-sesame"


def programs():
    found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
    assert any(found), "PostgreSQL is not installed. On Debian: apt-get install postgresql"
    return Path(next(filter(None, found))).resolve().parent


class Cluster:
    def __init__(self, *, fsync=True):
        """Without `fsync` it still loses nothing when it is stopped, since the machine runs on."""
        self._fsync = fsync
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        self._folder = Path(tempfile.mkdtemp(prefix="reach-postgres-"))
        self._numbers = count()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]

    def __enter__(self):
        (self._folder / "password").write_text(PASSWORD)
        for path in (self._folder, self._folder / "password") if self._user else ():
            shutil.chown(path, self._user)
        self._run(
            "initdb", "-U", "reach", "-A", "password", "--pwfile", "password", "-E", "UTF8", "--no-locale", "--no-sync"
        )
        self.start()
        with closing(Postgres(Location.of(self._create("migrated", "template0")))) as database:
            database.own_id()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def new_database(self, *, empty=False):
        return self._create(f"test_{next(self._numbers)}", "template0" if empty else "migrated")

    def drop(self, url):
        """Each database that is left makes a restart slower."""
        self.start()
        self.query(self._url("postgres"), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def start(self):
        if not self._is_running:
            options = f"-p {self._port} -h 127.0.0.1 -k '' -c fsync={self._fsync}"
            self._run("pg_ctl", "start", "--wait", "--log", "log", "--options", options)

    def stop(self):
        """As in a crash, with no checkpoint."""
        if self._is_running:
            self._run("pg_ctl", "stop", "--wait", "--mode", "immediate")

    def query(self, url, sql):
        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    @property
    def _is_running(self):
        return (self._folder / "data/postmaster.pid").exists()

    def _create(self, name, template):
        self.query(self._url("postgres"), f"CREATE DATABASE {name} TEMPLATE {template}")
        return self._url(name)

    def _url(self, name):
        return f"postgresql://reach:{PASSWORD}@127.0.0.1:{self._port}/{name}"

    def _run(self, program, *arguments):
        command = [programs() / program, *arguments, "--pgdata", "data"]
        result = subprocess.run(command, user=self._user, cwd=self._folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
