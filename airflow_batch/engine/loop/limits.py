"""When a loop has failed, and how to say so."""

import math
from dataclasses import dataclass
from fractions import Fraction

from airflow_batch.components.builtin.foreach import ForEach
from airflow_batch.engine.calls.outages import FAILURES_IN_A_ROW
from airflow_batch.engine.error_groups import ErrorGroup
from airflow_batch.errors import BatchError
from airflow_batch.stats import Counts


class LoopFailedError(BatchError):
    """More of a loop's records failed than it allows."""


@dataclass(frozen=True)
class FailureLimit:
    allowed: float
    setting: str
    all_may_fail: bool = True

    @classmethod
    def of(cls, config: ForEach, total: int, has_messages: bool = False) -> "FailureLimit":
        count, percent = config.max_failed_records, config.max_failed_percent
        if count is None:
            count = 0 if config.break_on_error and percent is None else -1
        limits = [(math.inf if count < 0 else count, f"max_failed_records ({count})")]
        if percent is not None:
            limits.append((total * Fraction(str(percent)) // 100, f"max_failed_percent ({percent:g})"))
        # A failed message comes back, and may be all that a quiet queue has. So few say nothing about the service.
        is_too_few = has_messages and total < FAILURES_IN_A_ROW and "fail_if_all_fail" not in config.model_fields_set
        return cls(*min(limits), all_may_fail=is_too_few or not config.fail_if_all_fail)

    def error_for(self, stage_id: str, counts: Counts, total: int, errors: list[ErrorGroup]) -> LoopFailedError | None:
        if counts.failed > self.allowed:
            reason = f"{counts.failed:,} of {total:,} records failed, more than {self.setting} allows"
        elif counts.failed == total > 0 and not self.all_may_fail:
            reason = f"all {total:,} records failed, and fail_if_all_fail is true"
        else:
            return None
        return LoopFailedError(f"Loop {stage_id!r} failed: {reason}." + "".join(f"\n  {each}" for each in errors[:5]))
