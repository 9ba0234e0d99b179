"""Reads from a refusal's headers how long the server asks us to wait."""

import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

MAX_WAIT = 3660
"""The longest that is waited out, in seconds: a quota of an hour, and a minute for clocks that differ."""

_SECONDS = re.compile(r"[0-9]{1,16}(\.[0-9]+)?")
_QUOTA_PREFIXES = ("x-ratelimit-", "x-rate-limit-", "ratelimit-")
_EARLIEST_TIMESTAMP = 1e9
"""A reset is a number of seconds to wait, or a Unix time in seconds or in milliseconds. Only its size tells which."""


def stated_wait(status: int, headers: Mapping[str, str]) -> float | None:
    """The seconds that `Retry-After` gives, or else those until a quota that is used up is reset."""
    text = headers.get("retry-after", "")
    if _SECONDS.fullmatch(text):
        return float(text)
    if (moment := _timestamp(text)) is not None:
        return _until(moment, headers)
    for prefix in _QUOTA_PREFIXES:
        # GitHub states the reset in every response, including a 403 for a missing permission.
        is_used_up = headers.get(f"{prefix}remaining", "0" if status == 429 else "") == "0"
        if is_used_up and _SECONDS.fullmatch(text := headers.get(f"{prefix}reset", "")):
            if (reset := float(text)) < _EARLIEST_TIMESTAMP:
                return reset
            return _until(reset / 1000 if reset >= 1000 * _EARLIEST_TIMESTAMP else reset, headers)
    return None


def _until(moment: float, headers: Mapping[str, str]) -> float:
    """Our clock is the finer one, but it counts only as far as it agrees with the server's."""
    now = time.time()
    if (theirs := _timestamp(headers.get("date", ""))) is not None and not theirs <= now < theirs + 2:
        now = theirs
    return max(moment - now, 0.0)


def _timestamp(http_date: str) -> float | None:
    try:
        return mktime_tz(parts) if (parts := parsedate_tz(http_date)) else None
    except (ValueError, OverflowError):
        return None
