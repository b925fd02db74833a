"""Runs Procrastinate's worker, starts it again when the server has been away, and requeues the jobs of stalled ones."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import procrastinate
import psycopg
from procrastinate.exceptions import ConnectorException

from agent_reach.state.postgres.queue import QUEUE, TASK

log = logging.getLogger("agent_reach.state")

_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_FOR_A_CONNECTION = 3.0
_SECONDS_TO_SHUT_DOWN = 10.0
_HEARTBEATS_MISSED = 5
_AWAY = (ConnectorException, psycopg.Error)

Deliver = Callable[[str], Awaitable[bool]]


class _NotOver(Exception):
    pass


async def consume(conninfo: str, deliver: Deliver, at_once: int, stalled_after: float, until: asyncio.Event) -> None:
    """`deliver` gets a call's id. Unless it says that this is over, it is delivered again."""
    async with asyncio.TaskGroup() as group:
        consuming = group.create_task(_keep_consuming(conninfo, deliver, at_once, stalled_after))
        try:
            await until.wait()
        finally:
            await _end(consuming, _SECONDS_TO_SHUT_DOWN)


async def _end(task: asyncio.Task[None], patience: float) -> None:
    """The driver may swallow a cancellation, or raise an error in its place, so one is not enough."""
    while task.cancel():
        await asyncio.wait([task], timeout=patience)


async def _keep_consuming(conninfo: str, deliver: Deliver, at_once: int, stalled_after: float) -> None:
    while (task := asyncio.current_task()) and not task.cancelling():
        try:
            await _consume(conninfo, deliver, at_once, stalled_after)
        except* _AWAY as errors:
            log.info("The queue cannot be reached: %r", errors.exceptions[0])
        await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)


async def _consume(conninfo: str, deliver: Deliver, at_once: int, stalled_after: float) -> None:
    connector = procrastinate.PsycopgConnector(
        conninfo=conninfo, min_size=1, max_size=3, timeout=_SECONDS_FOR_A_CONNECTION
    )
    app = procrastinate.App(connector=connector)

    @app.task(name=TASK, queue=QUEUE, retry=procrastinate.RetryStrategy(wait=1))
    async def run(call_id: str) -> None:
        if not await deliver(call_id):
            raise _NotOver(call_id)

    await (await psycopg.AsyncConnection.connect(conninfo)).close()  # a pool would back off for ever longer
    async with app.open_async():
        recovering = asyncio.create_task(_requeue_stalled(app, stalled_after))
        try:
            await app.run_worker_async(
                queues=[QUEUE],
                concurrency=at_once,
                delete_jobs="always",
                fetch_job_polling_interval=_SECONDS_BETWEEN_LOOKS,
                update_heartbeat_interval=stalled_after / _HEARTBEATS_MISSED,
                stalled_worker_timeout=max(stalled_after, 30),
                shutdown_graceful_timeout=0,
                install_signal_handlers=False,
            )
        finally:
            await _end(recovering, _SECONDS_BETWEEN_LOOKS)


async def _requeue_stalled(app: procrastinate.App, stalled_after: float) -> None:
    while True:
        with suppress(*_AWAY):  # also when another worker was first
            for job in await app.job_manager.get_stalled_jobs(queue=QUEUE, seconds_since_heartbeat=stalled_after):
                await app.job_manager.retry_job(job)
        await asyncio.sleep(stalled_after / _HEARTBEATS_MISSED)
