"""The cases of the accelerator benchmark.

Each `prepare_*` function builds and compiles its work, and returns a function that times it. That
returns rows with the rates or seconds of jaxrl on the default device ("jaxrl"), of the peer there
("peer") and of jaxrl on the host's CPU ("cpu"). Without an accelerator the sizes are small.
"""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from benchmarks import envs, inventory, problems
from benchmarks.harness import measure_median_time, time_call
from benchmarks.learning.cases import CASES, LEARNING_STARTS
from benchmarks.learning.throughput import create_equal_work_agent
from jaxrl.planning.bellman import Model, backup
from jaxrl.runtime.resources import get_core_count

PLATFORM = jax.default_backend()
IS_CPU = PLATFORM == "cpu"
DEVICES = {"jaxrl": jax.local_devices()[0], "cpu": jax.local_devices(backend="cpu")[0]}
DISCOUNT = 0.99
TOLERANCE = 1e-6
# name: (generator, its size on an accelerator, and on a CPU)
MODELS = {
    "dense": (problems.dense, 6000, 1000),
    "sparse": (functools.partial(problems.sparse, merge=False), 3_000_000, 100_000),
    "maze": (problems.maze, 1800, 200),
}


def wait_for(function, *inputs):
    return jax.block_until_ready(function(*inputs))


def get_plain_arrays(problem):
    """Probabilities [S, A, S] and None, or probabilities and successors [S, A, K]."""
    if problem.is_dense:
        return problem.transitions, None
    matrix = problem.transitions
    lengths = np.diff(matrix.indptr)
    is_entry = np.arange(lengths.max()) < lengths[:, None]
    entries = np.where(is_entry, matrix.indptr[:-1, None] + np.arange(lengths.max()), 0)
    shape = (*problem.rewards.shape, -1)
    return (matrix.data[entries] * is_entry).reshape(shape), matrix.indices[entries].reshape(shape)


@jax.jit
def iterate_values(probabilities, successors, rewards):
    """Value iteration in plain JAX, until the span of the change proves `TOLERANCE`."""

    def update(carry):
        values = carry[0]
        if successors is None:
            expected = probabilities @ values
        else:
            expected = (probabilities * values[successors]).sum(-1)
        new_values = (rewards + DISCOUNT * expected).max(1)
        return new_values, (new_values - values).min(), (new_values - values).max()

    gain = DISCOUNT / (1 - DISCOUNT) / 2
    start = (jnp.zeros(len(rewards)), -jnp.inf, jnp.inf)
    values, low, high = jax.lax.while_loop(
        lambda carry: gain * (carry[2] - carry[1]) > TOLERANCE, update, start
    )
    return values + gain * (low + high)


def prepare_model(name):
    """A backup in GB/s beside a plain read; a warm solve in seconds beside value iteration."""
    jax.config.update("jax_enable_x64", True)
    generate, *sizes = MODELS[name]
    problem = generate(np.random.default_rng(0), sizes[IS_CPU])
    mdp = problem.model()
    solve = functools.partial(jaxrl.solve, mdp, discount=DISCOUNT, progress=False)
    default_device = solve().device
    plain_inputs = jax.device_put((*get_plain_arrays(problem), problem.rewards))
    expected = np.asarray(iterate_values(*plain_inputs))
    step = jax.jit(backup)
    model = Model(mdp.transitions, mdp.rewards, DISCOUNT)
    inputs = {side: jax.device_put((model, expected), device) for side, device in DEVICES.items()}
    for side, device in DEVICES.items():
        np.testing.assert_allclose(step(*inputs[side])[0], expected, atol=TOLERANCE, rtol=0)
        solution = solve(device=device)
        np.testing.assert_allclose(solution.values, expected, atol=2 * TOLERANCE, rtol=0)
    block = jnp.ones(2**24 if IS_CPU else 2**28)
    read = jax.jit(jnp.sum)
    wait_for(read, block)

    def measure_bandwidth(byte_count, function, *inputs):
        seconds, _ = measure_median_time(
            lambda: jax.block_until_ready([function(*inputs) for _ in range(10)]), budget=0.2
        )
        return 10 * byte_count / 1e9 / seconds

    def measure():
        label = f"{name}, {mdp.num_states:,} states"
        byte_count = mdp.transitions.nbytes + mdp.rewards.nbytes
        bandwidth = {side: measure_bandwidth(byte_count, step, *inputs[side]) for side in DEVICES}
        bandwidth["peer"] = measure_bandwidth(block.nbytes, read, block)
        seconds = {
            side: measure_median_time(functools.partial(solve, device=device), budget=0.2)[0]
            for side, device in DEVICES.items()
        }
        seconds["peer"] = time_call(lambda: wait_for(iterate_values, *plain_inputs))[0]
        return [
            {"work": f"Backup: {label}", "unit": "GB/s", **bandwidth},
            {"work": f"Solve: {label}", "unit": "s", "default": default_device, **seconds},
        ]

    return measure


def prepare_stepping(name):
    """Steps a second with random actions, reduced to returns, beside gymnax."""
    key = jax.random.key(0)
    env = jaxrl.make(name)
    runners = {side: functools.partial(envs.step_with_batch, env) for side in DEVICES}
    if importlib.util.find_spec("gymnax"):
        runners["peer"] = functools.partial(envs.step_with_gymnax, name)
    step_counts = {1024: 1000} if IS_CPU else {1024: 1000, 65_536: 500, 2**20: 200}
    envs.STEPS.update(step_counts)
    programs = {}
    for num_envs, step_count in step_counts.items():
        results = []
        for side, runner in runners.items():
            program = jax.jit(functools.partial(runner, num_envs, False))
            side_key = jax.device_put(key, DEVICES.get(side, DEVICES["jaxrl"]))
            programs[num_envs, side] = functools.partial(wait_for, program, side_key)
            results.append(jax.device_get(programs[num_envs, side]()))
        envs.check_agreement(results[0], results[-1], step_count)

    def measure():
        return [
            {"work": f"Stepping: {name}, {num_envs:,} instances", "unit": "steps/s"}
            | {
                side: num_envs
                * step_count
                / measure_median_time(programs[num_envs, side], budget=0.1)[0]
                for side in runners
            }
            for num_envs, step_count in step_counts.items()
        ]

    return measure


def prepare_training(name, seed_count):
    """Warm steps a second through `train`. The CPU trains at most one seed on each core."""
    case = CASES[name]
    options = {"steps": case.steps, "eval_episodes": 0, "progress": False}
    train = functools.partial(
        jaxrl.train, jaxrl.make(case.env), create_equal_work_agent(case), **options
    )
    seed_counts = {"jaxrl": int(seed_count), "cpu": min(int(seed_count), get_core_count())}
    for side, device in DEVICES.items():
        train(steps=LEARNING_STARTS, seeds=seed_counts[side], device=device)

    def measure():
        rates = {}
        for side, device in DEVICES.items():
            seconds, run = time_call(
                functools.partial(train, seeds=seed_counts[side], device=device)
            )
            assert (run.status == "finished").all()
            rates[side] = int(run.steps.sum()) / seconds
        label = f"{case.agent.upper()}: {case.num_envs:,} instances, seeds={seed_count}"
        return [{"work": label, "unit": "steps/s", **rates}]

    return measure


def prepare_inventory(life, side):
    """Seconds from the problem to its policy, compilation included, beside mdpax."""
    life = int(life)
    wait_for(jnp.zeros, 1)  # starting the device is not timed

    def measure():
        if side == "peer":
            seconds, orders = inventory.run_mdpax(life)
        else:
            with jax.default_device(DEVICES[side]):
                seconds, orders = inventory.run_jaxrl(life, True)
        label = f"Inventory: life {life}, {11**life:,} states"
        return [{"work": label, "unit": "s", side: seconds, f"{side}_mean_order": orders.mean()}]

    return measure
