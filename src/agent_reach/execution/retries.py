"""Decides whether a failed attempt is made again, and how soon."""

import random

from agent_reach.catalog.risk import read_risk
from agent_reach.catalog.tool import Tool
from agent_reach.config import ReachConfig
from agent_reach.execution.faults import is_timeout, retry_after

LONGEST_WAIT = 30.0


def wait_before_retry(tool: Tool, config: ReachConfig, error: Exception, retries_made: int) -> float | None:
    """Seconds to wait after a transient `error`, or None to give up."""
    allowed = config.max_retries if tool.max_retries is None else tool.max_retries
    asked = retry_after(error)
    if retries_made >= allowed or asked > LONGEST_WAIT or not _is_safe_to_repeat(tool, error):
        return None
    backoff = config.retry_backoff if tool.retry_backoff is None else tool.retry_backoff
    wait = config.retry_delay
    for _ in range(retries_made):
        wait = min(wait * backoff, LONGEST_WAIT)
    return max(asked, wait * random.uniform(0.75, 1.25))


def _is_safe_to_repeat(tool: Tool, error: Exception) -> bool:
    if tool.idempotent or tool.has_side_effects:
        return tool.idempotent
    # After a timeout the first attempt may still be running, so a guess that the tool only reads is not enough.
    only_guessed = tool.risk_inferred and not read_risk(tool.name).stated
    return not (is_timeout(error) and only_guessed and tool.max_retries is None)
