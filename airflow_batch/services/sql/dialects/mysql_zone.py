"""The time zone of a MySQL session. A TIMESTAMP is an instant, but travels as that zone's time, without an offset."""

import logging
import re
from bisect import bisect_right
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, timezone
from itertools import pairwise
from typing import Any, Self

from sqlalchemy import Connection

log = logging.getLogger(__name__)

_EPOCH = datetime(1970, 1, 1)
_WEEKS = range(1, 2**32, 7 * 86_400)
"""A second in each week that a TIMESTAMP can hold. No zone changes its offset and back again within a week."""
_COLUMNS_PER_QUERY = 1000


class SessionZone:
    def __init__(self, changes: Sequence[tuple[int, timedelta]]) -> None:
        """`changes` has each Unix time from which the zone has a new offset, in order, with that offset."""
        self._starts = [_EPOCH + timedelta(seconds=second) for second, _ in changes[1:]]
        self._zones = [timezone(offset) for _, offset in changes]
        offsets = list(pairwise(offset for _, offset in changes))
        self._local_starts = [start + after for start, (_, after) in zip(self._starts, offsets, strict=True)]
        self._local_ends = [start + before for start, (before, _) in zip(self._starts, offsets, strict=True)]
        self._has_warned = False

    @classmethod
    def of(cls, connection: Connection) -> Self:
        """Asks the server, which often knows its zone only as SYSTEM, and may have other rules for it than Python."""
        name, system = connection.exec_driver_sql("SELECT @@time_zone, @@system_time_zone").one()
        is_fixed = re.fullmatch(r"[-+][\d:]+|UTC", system if name == "SYSTEM" else name)
        samples = list(_offsets(connection, _WEEKS[:1] if is_fixed else _WEEKS).items())
        spans = [(start, end, offset) for (start, offset), (end, later) in pairwise(samples) if offset != later]
        while any(end - start > 1 for start, end, _ in spans):  # All changes are bisected together.
            found = _offsets(connection, middles := [(start + end) // 2 for start, end, _ in spans])
            spans = [
                (middle, end, offset) if found[middle] == offset else (start, middle, offset)
                for middle, (start, end, offset) in zip(middles, spans, strict=True)
            ]
        return cls([samples[0], *_offsets(connection, [end for _, end, _ in spans]).items()])

    def instant(self, local: datetime) -> datetime:
        """A time of this zone, with its offset. In an hour that the clocks repeat, it is the earlier of the two."""
        return local.replace(tzinfo=self._zones[bisect_right(self._local_ends, local)])

    def local(self, instant: datetime) -> datetime:
        """An instant as this zone's time, without an offset."""
        zone = self._zones[bisect_right(self._starts, instant.astimezone(UTC).replace(tzinfo=None))]
        return instant.astimezone(zone).replace(tzinfo=None)

    def read(self, value: Any) -> Any:
        """The instant of a TIMESTAMP in a result."""
        if type(value) is not datetime:
            return value
        if not self._has_warned and bisect_right(self._local_starts, value) > bisect_right(self._local_ends, value):
            self._has_warned = True
            log.warning(
                "The TIMESTAMP %s lies in an hour that the session's time zone repeats, and is taken for the earlier "
                "of the two. Select UNIX_TIMESTAMP() of the column to tell them apart.",
                value,
            )
        return self.instant(value)


def _offsets(connection: Connection, seconds: Sequence[int]) -> dict[int, timedelta]:
    """The session's offset at each of these Unix times that the server can hold. Most end in 2038."""
    offsets = {}
    for first in range(0, len(seconds), _COLUMNS_PER_QUERY):
        asked = seconds[first : first + _COLUMNS_PER_QUERY]
        times = connection.exec_driver_sql(f"SELECT {', '.join(f'FROM_UNIXTIME({each})' for each in asked)}").one()
        for second, local in zip(asked, times, strict=True):
            if local is not None:
                offsets[second] = datetime.fromisoformat(str(local)) - _EPOCH - timedelta(seconds=second)
    return offsets
