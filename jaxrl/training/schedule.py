"""The updates at which a run reports metrics and scores its policies."""

from typing import NamedTuple

# The approximate number of reports in a run.
REPORT_COUNT = 50


class Schedule(NamedTuple):
    """The length of a run, and when it is scored and stopped.

    Attributes:
        total: The number of updates.
        stride: The environment steps in one update, over all instances.
        score_interval: The updates between scores, or 0 for no scores.
        target: The score at which a trial stops, if any.
    """

    total: int
    stride: int
    score_interval: int
    target: float | None

    def is_scored(self, update_count: int) -> bool:
        """Return whether the policy is scored after `update_count` updates."""
        if not self.score_interval:
            return False
        return update_count % self.score_interval == 0 or update_count == self.total

    def get_next_report(self, update_count: int) -> int:
        """Return the update count of the next report. Reports divide each score interval evenly."""
        report_interval = max(1, round(self.total / REPORT_COUNT))
        period = self.score_interval or self.total
        reports_per_period = max(1, round(period / report_interval))
        period_count, offset = divmod(update_count, period)
        report_index = ((offset + 1) * reports_per_period - 1) // period + 1
        return min(self.total, period_count * period + report_index * period // reports_per_period)
