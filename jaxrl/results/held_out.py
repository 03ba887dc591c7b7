"""The result of cross-validating a policy on its log."""

import dataclasses

from jaxrl.formats.archive import Header
from jaxrl.models.objective import Objective
from jaxrl.results.formatting import format_score, format_summary

# A state-action pair with fewer samples than this counts towards `thin_share`.
MIN_SUPPORT_COUNT = 10


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class HeldOut:
    """A two-fold cross-validation: a policy from each half of a log is scored on the other half.

    The log is split by episode.

    Attributes:
        mean: The mean of the two scores. It is biased low, as each policy used half of the data.
        interval: A 95% interval for the true value of the policy from the whole log.
        claimed: That policy's value on the whole log's counts, which is biased high.
        behaviour: The value of the logged behaviour policy.
        thin_share: The fraction of that policy's steps whose action has under 10 samples.
        supported: Whether the data can support a recommendation.
        verdict: The reason for `supported`, as text.
        objective: The objective that was scored.
    """

    mean: float
    interval: tuple[float, float]
    claimed: float
    behaviour: float
    thin_share: float
    supported: bool
    verdict: str
    objective: Objective

    def to_saved(self) -> Header:
        """Return every field except `objective`, for a file header or as JSON."""
        return {name: value for name, value in vars(self).items() if name != "objective"}

    @staticmethod
    def from_saved(saved: Header, objective: Objective) -> "HeldOut":
        """Rebuild the result from the output of `to_saved`."""
        fields: Header = saved | {"interval": tuple(saved["interval"])}
        return HeldOut(**fields, objective=objective)

    def summary(self, title: str, lines: dict[str, str]) -> str:
        """Format `lines` and these statistics under `title`, with a negative verdict first."""
        low, high = map(format_score, self.interval)
        lines = lines | {
            "held_out": f"{format_score(self.mean)}; the true value is {low} to {high} (95%)",
            "behaviour": f"{format_score(self.behaviour)}, for what was logged",
            "claimed": f"{format_score(self.claimed)}, taking the counts at face value",
            "thin_share": f"{self.thin_share:.0%} of its steps rest on under "
            f"{MIN_SUPPORT_COUNT} samples",
        }
        if self.supported:
            return format_summary(title, lines | {"verdict": self.verdict})
        warning = f"This log cannot support a recommendation: {self.verdict}."
        return f"{warning}\n{format_summary(title, lines)}"

    def __repr__(self) -> str:
        return self.summary(f"Held out: {self.objective}", {})
