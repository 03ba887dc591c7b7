"""The agents' arithmetic, compared with worked examples, SciPy and reference loops."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
import scipy.stats

import jaxrl
from jaxrl.agents.agent import Experience, Spaces
from jaxrl.agents.deep import batches, distributions, features, networks
from jaxrl.agents.deep.actor_critic import OnPolicyBatch, compute_policy_gradient_loss
from jaxrl.agents.deep.ppo import compute_ppo_loss
from jaxrl.agents.deep.replay import ReplayBatch
from jaxrl.backend.dispatch import trace_for_platform

KEY = jax.random.key(0)
SPACES = Spaces(jaxrl.Box(-9, 9, (1,)), jaxrl.Discrete(2), False)
LINEAR = {"hidden": (), "normalize_observations": False, "discount": 0.5}


def create_linear_params(kernel, bias):
    return {"layers": {"_Dense_0": {"kernel": jnp.float32([kernel]), "bias": jnp.float32(bias)}}}


def test_dqn_targets_use_the_best_legal_action():
    legal = np.array([[True, True, False], [True] * 3])
    batch = ReplayBatch(None, None, None, np.array([1.0, 2.0]), np.array([0.5, 0.0]), None, legal)
    online = np.array([[3.0, 1, 9], [1, 1, 1]])
    target = np.array([[2.0, 4, 9], [7, 7, 7]])
    assert jaxrl.DQN(double=True).compute_td_targets(batch, online, target).tolist() == [2, 2]
    assert jaxrl.DQN(double=False).compute_td_targets(batch, online, target).tolist() == [3, 2]


def test_dqn_update_matches_a_worked_example():
    sizes = {"num_envs": 1, "batch_size": 1, "buffer_size": 1, "n_step": 1, "learning_starts": 0}
    options = {"optimizer": optax.sgd, "learning_rate": 0.1, "normalize_rewards": False}
    agent = jaxrl.DQN(**LINEAR, **sizes, **options, target_update_interval=1, tau=0.5)
    state = jax.jit(agent.init, static_argnums=1)(KEY, SPACES)
    state = state._replace(
        train_state=agent.create_train_state(create_linear_params([1, 2], [0, 0])),
        target_params=create_linear_params([0, 1], [0, 0]),
    )
    one = np.ones((1, 1), np.float32)
    false = np.zeros((1, 1), bool)
    transitions = jaxrl.Transition(2 * one[None], None, one, 4 * one[None], false, ~false)
    experience = Experience(transitions, None, None, np.zeros((1, 1), np.int32))
    state, metrics = jax.jit(agent.update)(state, KEY, experience, 0.0)
    # Q = 2, and the target is 1 + 0.5 * 4, so the weight gains 0.1 * 1 * 2 and the bias 0.1.
    assert (metrics["value"], metrics["value_loss"]) == (2, 0.5)
    layer = state.train_state.params["layers"]["_Dense_0"]
    assert [*layer["kernel"][0], *layer["bias"]] == pytest.approx([1.2, 2, 0.1, 0])
    assert state.target_params["layers"]["_Dense_0"]["kernel"][0] == pytest.approx([0.6, 1.5])


def test_ppo_loss_has_no_gradient_where_it_is_clipped():
    ratios = np.array([1.5, 1.5, 0.5, 0.5, 1.1])
    advantages = np.array([2, -2, 2, -2, 1.0])
    rows = OnPolicyBatch(None, None, None, np.zeros(5), advantages, None)
    losses = compute_ppo_loss(np.log(ratios), rows, clip_range=0.2)
    assert losses == pytest.approx([-2.4, 3, -1, 1.6, -1.1])
    compute_gradients = jax.grad(lambda x: compute_ppo_loss(x, rows, clip_range=0.2).sum())
    assert compute_gradients(np.log(ratios)) == pytest.approx([0, 3, -1, 0, -1.1])
    assert np.isfinite(compute_gradients(np.full(5, 200.0))).all()


def test_advantages_and_policy_gradient_match_a_worked_example():
    options = {"normalize_advantages": False, "normalize_values": False, "max_grad_norm": None}
    agent = jaxrl.A2C(**LINEAR, **options, optimizer=optax.sgd, learning_rate=0.4, entropy_coef=0)
    state = jax.jit(agent.init, static_argnums=1)(KEY, SPACES)
    actor = agent.create_train_state(create_linear_params([0, 0], [0, 0]))
    critic = agent.create_train_state(create_linear_params([1], [0]))
    state = state._replace(actor=actor, critic=critic)
    # V(s) = s. The time limit falls after the second step, and the third step terminates.
    obs = np.float32([1, 2, 3, 1])
    next_obs = np.float32([2, 8, 5, 6])
    flags = np.eye(4, dtype=bool)[..., None]
    transitions = jaxrl.Transition(
        obs[:, None, None], None, np.ones((4, 1)), next_obs[:, None, None], flags[2], flags[1]
    )
    notes = np.array([[0], [0], [1], [1]]), np.zeros((4, 1, 2))

    @jax.jit
    def run_update(state):
        experience = Experience(transitions, None, None, notes)
        state, rows, _ = agent.compute_advantages(state, experience, 0.5)
        no_baseline = agent.compute_advantages(state, experience, 1.0, baseline=False)[1]
        return (
            rows,
            no_baseline,
            agent.update_networks(state, rows, compute_policy_gradient_loss, 0.0),
        )

    rows, no_baseline, state = run_update(state)
    assert rows.value_target == pytest.approx([2.75, 5, 1, 4])
    assert rows.advantage == pytest.approx([1.75, 3, -2, 3])
    assert no_baseline.advantage == pytest.approx([3.5, 5, 1, 4])
    # Each step adds advantage * (chosen - 1/2) to the logits' gradient.
    assert state.actor.params["layers"]["_Dense_0"]["bias"] == pytest.approx([0.1875, -0.1875])
    assert state.critic.params["layers"]["_Dense_0"]["bias"] == pytest.approx([0.575])


def test_sac_soft_values_use_the_minimum_critic():
    agent = jaxrl.SAC(**LINEAR)
    policy = agent.policy(jax.jit(agent.init, static_argnums=1)(KEY, SPACES))
    policy = policy.replace(params=create_linear_params([0, 0], np.log([1, 3])))
    critics = jax.tree.map(
        lambda *x: np.stack(x),
        create_linear_params([4, 0], [0, 8]),
        create_linear_params([8, 4], [0, 0]),
    )
    legal = np.array([[True, True], [True, False]])
    q, entropy = jax.jit(agent.compute_soft_values)(
        policy, critics, np.float32([[1], [2]]), legal, None
    )
    assert q == pytest.approx([4, 8])
    assert entropy == pytest.approx([scipy.stats.entropy([1, 3]), 0])


@pytest.mark.parametrize("size", [3, 20])
def test_masked_softmax_matches_scipy(size):
    rng = np.random.default_rng(size)
    logits = 30 * rng.normal(size=(50, size))
    legal = rng.random((50, size)) < 0.5
    legal[:, -1] = True
    actions = np.full(50, size - 1)

    def compute_statistics(logits):
        distribution = distributions.Categorical(distributions.mask_scores(logits, legal))
        log_probs, entropies = distribution.log_prob_and_entropy(actions)
        return (log_probs + 1e-9 * entropies).sum(), (log_probs, entropies, distribution.mode())

    gradients, (log_probs, entropies, modes) = jax.jit(jax.grad(compute_statistics, has_aux=True))(
        logits
    )
    expected = scipy.special.log_softmax(np.where(legal, logits, -np.inf), axis=1)
    assert log_probs == pytest.approx(expected[:, -1], abs=1e-4)
    assert entropies == pytest.approx(scipy.stats.entropy(np.exp(expected), axis=1), abs=1e-4)
    assert (modes == expected.argmax(1)).all()
    np.testing.assert_allclose(gradients, np.eye(size)[-1] - np.exp(expected), atol=1e-4)


def test_sampled_actions_have_the_expected_frequencies():
    legal = np.array([True, False, True, True])
    scores = np.tile(np.log([1, 9, 2, 5]), (20_000, 1))

    @jax.jit
    def sample_actions(key):
        softmax = distributions.Categorical(distributions.mask_scores(scores, legal)).sample(key)
        return softmax, distributions.sample_epsilon_greedy(key, scores, legal, 0.3)

    softmax, greedy = (np.bincount(actions) / 20_000 for actions in sample_actions(KEY))
    assert softmax == pytest.approx([1 / 8, 0, 2 / 8, 5 / 8], abs=0.01)
    assert greedy == pytest.approx([0.1, 0, 0.1, 0.8], abs=0.01)
    assert softmax[1] == greedy[1] == 0


def test_gaussian_densities_match_scipy():
    mean, log_std, noise = np.random.default_rng(0).normal(size=(3, 5, 2)) / 2
    normal = scipy.stats.norm(mean, np.exp(log_std))
    samples = mean + np.exp(log_std) * noise
    log_probs, entropies = distributions.Gaussian(mean, log_std).log_prob_and_entropy(samples)
    assert log_probs == pytest.approx(normal.logpdf(samples).sum(1), abs=1e-5)
    assert entropies == pytest.approx(normal.entropy().sum(1), abs=1e-5)
    _, log_probs = distributions.SquashedGaussian(mean, log_std).transform_noise(noise)
    expected = normal.logpdf(samples) - np.log(1 - np.tanh(samples) ** 2)
    assert log_probs == pytest.approx(expected.sum(1), abs=1e-5)


@pytest.mark.parametrize(("instances", "steps", "size", "n"), [(3, 2, 17, 3), (5, 1, 5, 1)])
def test_replay_matches_a_reference_loop(instances, steps, size, n):
    sizes = {"num_envs": instances, "num_steps": steps, "buffer_size": size, "n_step": n}
    agent = jaxrl.DQN(**sizes, batch_size=1)
    rng = np.random.default_rng(0)
    shape = (10 * steps, instances)
    step_ids = np.arange(np.prod(shape), dtype=np.float32).reshape(*shape, 1)
    flags = rng.random((2, *shape)) < 0.2
    transitions = jaxrl.Transition(step_ids, None, rng.normal(size=shape), -step_ids, *flags)
    history = Experience(transitions, None, None, np.zeros(shape, np.int32))

    @jax.jit
    def add_and_sample(replay, experience):
        replay = replay.add_steps(experience)
        return replay, replay.sample(KEY, 300, instances, n, 0.5)

    replay = agent.create_replay_buffer(SPACES)
    for step_count in range(steps, shape[0] + 1, steps):
        latest = jax.tree.map(operator.itemgetter(slice(step_count - steps, step_count)), history)
        replay, batch = add_and_sample(replay, latest)
        if step_count < n:
            continue
        batch = jax.device_get(batch)
        oldest = max(0, step_count - replay.capacity // instances)
        assert set(batch.obs.ravel()) == set(step_ids[oldest : step_count - n + 1].ravel())
        for row, step_id in enumerate(batch.obs.ravel().astype(int)):
            start, instance = divmod(step_id, instances)
            reward = 0
            for offset in range(n):
                reward += 0.5**offset * transitions.reward[start + offset, instance]
                if flags[:, start + offset, instance].any():
                    break
            assert batch.reward[row] == pytest.approx(reward, abs=1e-6)
            assert batch.discount[row] == 0.5 ** (offset + 1) * ~flags[0, start + offset, instance]
            assert batch.next_obs[row] == -step_ids[start + offset, instance]


def test_each_epoch_uses_every_row_once():
    def record_minibatch(state, rows):
        step, history = state
        return step + 1, history.at[step].set(rows)

    start = (0, jnp.zeros((15, 7), int))
    epochs = np.reshape(
        batches.scan_minibatches(record_minibatch, start, KEY, jnp.arange(35), 3, 5)[1], (3, 35)
    )
    assert (np.sort(epochs) == np.arange(35)).all()
    assert len({frozenset(batch) for batch in epochs.reshape(15, 7).tolist()}) > 10


def test_splitting_a_batch_into_blocks_changes_no_result():
    rows = np.random.default_rng(0).normal(size=(1000, 3)).astype(np.float32)
    assert batches.average_over_blocks(lambda x: x.mean(0), rows) == pytest.approx(
        rows.mean(0), abs=1e-6
    )
    assert (batches.map_blocks(lambda x: 2 * x, rows) == 2 * rows).all()


def test_running_moments_match_numpy():
    values = np.random.default_rng(0).normal([5, -1000], [2, 0.5], size=(60, 2))
    moments = features.Moments.create_empty(2)
    add_values = jax.jit(features.Moments.add_values)
    for part in np.split(values, 20):
        moments = add_values(moments, part)
    assert moments.mean == pytest.approx(values.mean(0), rel=1e-5)
    assert moments.std == pytest.approx(values.std(0), rel=1e-3)


def test_finite_states_get_distinct_small_features():
    space = jaxrl.Fields(speed=range(-2, 3), item=100_000)
    states = space.element(np.random.default_rng(0).choice(space.size, 2000, replace=False))
    encoded = jax.jit(lambda x: features.encode_observations(space, [None], x))(states)
    assert encoded.shape[1] < 200
    assert len(np.unique(encoded[:, :-2], axis=0)) == 2000
    assert abs(encoded).max() == pytest.approx(1)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_convolution_gradients_match_xla_on_every_platform(platform):
    network = networks.Network(2, (), "relu")
    images = np.random.default_rng(0).random((2, 45, 38, 2)).astype(np.float32)

    def compute_reference_loss(params):
        *filters, head = params["layers"].values()
        x = images
        for layer, size, stride in zip(filters, (8, 4, 3), (4, 2, 1), strict=True):
            kernel = layer["kernel"].reshape(size, size, x.shape[-1], -1)
            axes = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "VALID", None, None, axes)
            x = jax.nn.relu(x + layer["bias"])
        return jnp.square(x.reshape(2, -1) @ head["kernel"] + head["bias"]).sum()

    params = jax.jit(lambda: network.init(KEY, None, images))()
    compute_gradients = jax.jit(jax.grad(lambda p: jnp.square(network.apply(p, images)).sum()))
    with trace_for_platform(platform), jax.default_matmul_precision("highest"):
        gradients = compute_gradients(params)
        expected_gradients = jax.jit(jax.grad(compute_reference_loss))(params)
    pairs = zip(jax.tree.leaves(gradients), jax.tree.leaves(expected_gradients), strict=True)
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, atol=1e-4)
        assert expected.any()
