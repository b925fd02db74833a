"""Starts `reach serve` for a benchmark."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

REACH = [sys.executable, "-m", "agent_reach"]
TOKEN = "only-for-this-benchmark"
HEADERS = {"Authorization": f"Bearer {TOKEN}"}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def listening(command: list[str], **variables: str) -> Iterator[tuple[subprocess.Popen, str]]:
    """The port is added to `command`. Gives the process and its address."""
    port, env = free_port(), os.environ | {"REACH_TOKEN": TOKEN} | variables
    with subprocess.Popen([*command, str(port)], env=env, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not _answers(port):
                time.sleep(0.1)
            yield process, f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
