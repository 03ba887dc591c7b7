import jax
import numpy as np
import pytest

import jaxrl

AGENT_OPTIONS = {"learning_rate": 0.5, "discount": 0.5}
EPISODES = [[("A", 2), ("B", 0), ("A", 4)], [("B", "pass", 8), ("A", None)]]


def test_td_matches_a_worked_example():
    prediction = jaxrl.predict(jaxrl.TD(**AGENT_OPTIONS), EPISODES, history=True)
    assert prediction.history.to_numpy().tolist() == [[1, 0], [1, 0.25], [2.5, 0.25], [2.5, 4.75]]
    assert prediction.history.index[3] == (1, 0, "B", 8)
    assert prediction.values.to_dict() == {"A": 2.5, "B": 4.75}
    assert prediction.visits.to_dict() == {"A": 2, "B": 2}


def test_td_lambda_matches_a_worked_example():
    prediction = jaxrl.predict(jaxrl.TD(**AGENT_OPTIONS, td_lambda=1), EPISODES[:1], history=True)
    # The errors are 2, 0.5 and 2.875, and the last is weighted by the traces 1.25 and 0.5.
    assert prediction.history.to_numpy().tolist() == [[1, 0], [1.125, 0.25], [2.921875, 0.96875]]


def test_monte_carlo_matches_a_worked_example():
    agent = jaxrl.MonteCarloPrediction(discount=0.5, initial_values={"B": 9, "C": 7})
    # The returns are 3, 2 and 4, and then 8 + 0.5 V(A).
    assert jaxrl.predict(agent, EPISODES).values.to_dict() == {"A": 3, "B": 5.75, "C": 7}
    every_visit = jaxrl.predict(agent.replace(first_visit=False), EPISODES)
    assert every_visit.values.to_dict() == {"A": 3.5, "B": 5.875, "C": 7}


def test_every_visit_values_equal_the_mean_returns():
    rng = np.random.default_rng(0)
    returns = {}
    episodes = [
        [((int(rng.integers(3)), "x"), rng.normal()) for _ in range(rng.integers(9))]
        for _ in range(60)
    ]
    for episode in episodes:
        for time, (state, _) in enumerate(episode):
            returns.setdefault(state, []).append(sum(reward for _, reward in episode[time:]))
    prediction = jaxrl.predict(jaxrl.MonteCarloPrediction(discount=1, first_visit=False), episodes)
    assert prediction.values.to_dict() == pytest.approx(
        {state: np.mean(samples) for state, samples in returns.items()}
    )


def test_td_learns_the_random_walk_from_a_rollout():
    transitions = jaxrl.rollout(
        jaxrl.make("random_walk"), None, jax.random.key(0), num_envs=20, num_steps=999
    )
    values = jaxrl.predict(jaxrl.TD(discount=1), transitions).values
    assert values[[1, 2, 3, 4, 5]].tolist() == pytest.approx(np.arange(1, 6) / 6, abs=0.06)


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([("A", 1), ("B", 2)], "Episode 0, step 0.*Give a list of episodes"),
        ([[("A", 1)], [("A", None), ("B", 1)]], "Episode 1, step 0"),
        ([[("A", float("nan"))]], "finite reward"),
        ([[]], "no steps"),
    ],
)
def test_malformed_episodes_are_rejected(episodes, message):
    with pytest.raises(ValueError, match=message):
        jaxrl.predict(jaxrl.TD(**AGENT_OPTIONS), episodes)
