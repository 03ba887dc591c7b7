"""The host loop's stopping order and interrupts, and resuming through it."""

import numpy as np
import pytest

import jaxrl
from jaxrl.planning.host_loop import Convergence, Solver, run_solver
from jaxrl.planning.soft import SoftSolver
from jaxrl.planning.stopping_rule import SolverOptions, StopReason
from tests.oracles import random_model

pytestmark = pytest.mark.filterwarnings("ignore::jaxrl.ConvergenceWarning")


class ScriptedSolver(Solver):
    """Reports one of `outcomes` for each step, or is interrupted where the outcome is None."""

    iteration_count = 0

    def __init__(self, outcomes):
        self.outcomes = outcomes

    def run_step(self):
        if self.outcomes[self.iteration_count] is None:
            raise KeyboardInterrupt
        self.iteration_count += 1
        return 0.5

    def check_convergence(self):
        return self.outcomes[self.iteration_count - 1]

    def export_state(self):
        return {}

    def restore_state(self, checkpoint):
        pass


@pytest.mark.parametrize(
    ("second_outcome", "max_iterations", "expected"),
    [
        (Convergence.CONVERGED, 2, None),
        (Convergence.IN_PROGRESS, 2, StopReason.MAX_ITERATIONS),
        (Convergence.STALLED, 2, StopReason.MAX_ITERATIONS),
        (Convergence.STALLED, 3, StopReason.ROUNDING),
        (None, 3, StopReason.INTERRUPT),
    ],
)
def test_convergence_precedes_limits_and_limits_precede_stalls(
    second_outcome, max_iterations, expected
):
    reported_counts = []
    options = SolverOptions(
        max_iterations=max_iterations, report=lambda count, _: reported_counts.append(count)
    )
    assert (
        run_solver(ScriptedSolver([Convergence.IN_PROGRESS, second_outcome]), options) is expected
    )
    assert reported_counts == ([1, 2] if second_outcome else [1])


def test_an_interrupt_before_the_first_result_propagates():
    with pytest.raises(KeyboardInterrupt):
        run_solver(ScriptedSolver([None]), SolverOptions())


def create_deterministic_model():
    return jaxrl.MDP.from_dense(*random_model(np.random.default_rng(0), 40, 3, successors=1))


def test_a_soft_solve_resumes_from_its_checkpoint(tmp_path, monkeypatch):
    model = create_deterministic_model()
    settings = {"discount": 0.999, "temperature": 0.01}
    expected = jaxrl.solve(model, **settings)
    assert expected.iterations > 1
    output_path = tmp_path / "soft.npz"
    partial = jaxrl.solve(model, **settings, out=output_path, checkpoint_every=1, max_iterations=2)
    assert partial.stopped_by == "max_iterations"

    step_numbers = []
    run_step = SoftSolver.run_step

    def record_step(self):
        step_numbers.append(self.iteration_count)
        return run_step(self)

    monkeypatch.setattr(SoftSolver, "run_step", record_step)
    resumed = jaxrl.solve(model, **settings, out=output_path)
    assert step_numbers == list(range(2, expected.iterations))
    np.testing.assert_array_equal(resumed.values, expected.values)
    np.testing.assert_array_equal(resumed.residuals, expected.residuals)
    assert [path.name for path in tmp_path.iterdir()] == ["soft.npz"]


def test_a_horizon_resumed_at_its_iteration_limit_stops_again(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrl.planning.horizon._MAX_CHUNK_STAGES", 2)
    model = create_deterministic_model()
    settings = {"horizon": 9, "out": tmp_path / "horizon.npz", "checkpoint_every": 1}
    first = jaxrl.solve(model, **settings, max_iterations=4)
    second = jaxrl.solve(model, **settings, max_iterations=4)
    assert (second.stopped_by, second.iterations) == ("max_iterations", 4)
    np.testing.assert_array_equal(second.values, first.values)
    resumed = jaxrl.solve(model, **settings)
    np.testing.assert_array_equal(resumed.values, jaxrl.solve(model, horizon=9).values)
