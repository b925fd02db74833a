import asyncio
from contextlib import contextmanager, suppress


@contextmanager
def working(reach):
    """Runs a worker in this process. It ends with its `Reach`, as a job that is run in place would."""
    running = reach._loop.start(reach._worker().run(asyncio.Event()))
    try:
        yield
    finally:
        running.cancel()
        with suppress(BaseException):
            running.result(10)
