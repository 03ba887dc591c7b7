"""The result of `Run.best`."""

import dataclasses

from jaxrl.core.policy import Policy
from jaxrl.core.sweep import describe_setting
from jaxrl.evaluation.results import ExactEvaluation, SampledEvaluation
from jaxrl.results.formatting import format_score, format_summary


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Best:
    """The best setting of a run, evaluated again on new episodes.

    Attributes:
        setting: The swept values, by name.
        policy: The batch of policies, one for each seed.
        evaluation: The result of `evaluate` for that batch.
        mean: The mean score over seeds.
        interval: A 95% interval for `mean` across seeds; with one seed, across its episodes.
    """

    setting: dict[str, float]
    policy: Policy
    evaluation: ExactEvaluation | SampledEvaluation
    mean: float
    interval: tuple[float, float]

    def __repr__(self) -> str:
        lines = {
            "setting": describe_setting(self.setting) or "the only one",
            "mean": format_score(self.mean),
            "interval": f"{' to '.join(map(format_score, self.interval))} (95%)",
        }
        return format_summary(f"Best, scored afresh: {self.evaluation.objective}", lines)
