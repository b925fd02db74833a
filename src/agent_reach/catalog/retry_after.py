"""Reads HTTP's `Retry-After` header."""

import re
from datetime import UTC
from email.utils import parsedate_to_datetime
from time import time


def seconds_asked(header: str) -> float:
    """The header holds seconds or a date. 0 for a date that has passed, and for anything else."""
    if re.fullmatch(r"[0-9]*\.?[0-9]+", header := header.strip()):
        return float(header)
    try:
        date = parsedate_to_datetime(header)
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time())
    except (ValueError, OverflowError):
        return 0.0
