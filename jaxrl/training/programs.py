"""The three compiled programs of training, for one trial or for several under `vmap`."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.stages import Compiled, Traced, Wrapped

from jaxrl.agents.agent import Spaces
from jaxrl.backend import compiler_options
from jaxrl.backend.sharding import ROW_AXIS
from jaxrl.backend.tuning import trace_for_default_device
from jaxrl.core.batch import Batch, refresh_env
from jaxrl.core.introspection.definitions import pin_definitions, refresh_definition
from jaxrl.core.keys import wrap_threefry_key
from jaxrl.core.memory import count_bytes, count_program_bytes, get_device_memory
from jaxrl.core.policy import Policy
from jaxrl.evaluation.episodes import advance_episodes
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_memory
from jaxrl.training import loop
from jaxrl.training.layouts import TRIAL_AXIS, Layout
from jaxrl.training.loop import Job, LoopState, UpdateRange, UpdateReport

type _JobAxes = tuple[int | None, ...]
type _Program = Callable[..., PyTree]


class ProgramSpec(NamedTuple):
    """The static inputs of compilation, other than the shapes of the arguments.

    Attributes:
        spaces: The environment's spaces.
        episode_count: The episodes in a score, or 0 for no scoring program.
        job_axes: Under `vmap`, 0 for each leaf of the job that differs between trials and None for
            the others. None without `vmap`.
        mesh: As in `Layout`.
    """

    spaces: Spaces
    episode_count: int
    job_axes: _JobAxes | None = None
    mesh: Mesh | None = None


class Programs(NamedTuple):
    """The compiled programs of a run.

    Attributes:
        initialize: `(job, key) -> state`.
        run_updates: `(job, state, update_range) -> (state, report)`. The state is donated.
        score_policy: `(job, policy, key, discount, max_steps) -> mean return`, or None.
        state_shapes: The shape, dtype and sharding of each leaf of the state.
        snapshot_shapes: The shape and dtype of each leaf of the agent's snapshot.
    """

    initialize: Compiled
    run_updates: Compiled
    score_policy: Compiled | None
    state_shapes: LoopState
    snapshot_shapes: PyTree


class _JittedPrograms(NamedTuple):
    initialize: Wrapped
    run_updates: Wrapped
    score_policy: Wrapped


def put_jobs_on_device(jobs: list[Job]) -> list[Job]:
    """Copy the jobs' leaves to the default device with equal dtypes, so that one program runs all.

    An array that several jobs have in common is copied once.

    Raises:
        ValueError: The jobs differ in structure or in the shape of a leaf.
    """
    refresh_definition(jobs[0].agent)
    refresh_env(jobs[0].env)
    signatures = {(jax.tree.structure(job), *map(np.shape, jax.tree.leaves(job))) for job in jobs}
    if len(signatures) > 1:
        raise ValueError(
            "The values in sweep change the sizes in the problem. Train once for each value."
        )
    agent_leaf_count = len(jax.tree.leaves(jobs[0].agent))
    columns = []
    for index, column in enumerate(zip(*map(jax.tree.leaves, jobs), strict=True)):
        is_float = index < agent_leaf_count or any(isinstance(leaf, float) for leaf in column)
        distinct_leaves = {id(leaf): leaf for leaf in column}
        typed_leaves = {
            leaf_id: np.array(leaf, "float32") if is_float and np.isscalar(leaf) else leaf
            for leaf_id, leaf in distinct_leaves.items()
        }
        device_leaves = jax.device_put(jax.device_get(typed_leaves))  # maybe from another device
        columns.append([device_leaves[id(leaf)] for leaf in column])
    structure = jax.tree.structure(jobs[0])
    return [
        jax.tree.unflatten(structure, [column[index] for column in columns])
        for index in range(len(jobs))
    ]


def stack_jobs(
    jobs: list[Job], layout: Layout
) -> tuple[Callable[[np.ndarray], Job], _JobAxes | None]:
    """Prepare the trials' `jobs` for the groups of `layout`.

    Returns:
        A function from a group's trial indices to the job that runs them, and the
        `ProgramSpec.job_axes` of such jobs.
    """
    if layout.is_data_parallel:
        return lambda trials: jax.device_get(jobs[0]), None
    if (width := layout.width) is None:
        return lambda trials: jobs[trials[0]], None
    columns = list(zip(*map(jax.tree.leaves, jobs), strict=True))
    axes = tuple(None if all(leaf is column[0] for leaf in column) else 0 for column in columns)

    def get_stacked_job(trials: np.ndarray) -> Job:
        padded_trials = np.resize(trials, width)
        leaves = [
            column[0] if axis is None else np.stack([column[trial] for trial in padded_trials])
            for column, axis in zip(columns, axes, strict=True)
        ]
        return jax.tree.unflatten(jax.tree.structure(jobs[0]), jax.device_put(leaves))

    return get_stacked_job, axes


def trace_programs(job: Job, spec: ProgramSpec, width: int | None) -> Iterator[Traced]:
    """Trace the programs lazily, in the order of `Programs`, for one trial or `width` of them."""
    jitted = _jit_programs(spec)
    keys = np.zeros(2 if width is None else (width, 2), np.uint32)
    initialize = jitted.initialize.trace(job, keys)
    yield initialize
    empty_range = UpdateRange(np.float32(0), np.int32(0), np.int32(0), np.float32(1), np.False_)
    state_shapes = _get_sharded_state_shapes(initialize.out_info, spec.mesh)
    run_updates = jitted.run_updates.trace(job, state_shapes, empty_range)
    yield run_updates
    if spec.episode_count:
        _, report = run_updates.out_info
        policy = _get_sharded_shapes(report.snapshot, spec.mesh if width else None, TRIAL_AXIS)
        discounts = np.ones(keys.shape[:-1], np.float32)
        yield jitted.score_policy.trace(job, policy, keys, discounts, np.int32(1))


def compile_programs(job: Job, spec: ProgramSpec, width: int | None) -> Programs:
    """Compile the programs for the default device, each while the next is being traced.

    Raises:
        MemoryError: The scoring program does not fit in the device's memory.
    """
    traces = trace_programs(job, spec, width)
    with ThreadPoolExecutor(3) as pool, trace_for_default_device():

        def start_compiling(
            traced: Traced, options: compiler_options.CompilerOptions
        ) -> Future[Compiled]:
            return pool.submit(traced.lower().compile, options)

        traced_initialize = next(traces)
        options = compiler_options.get_initialization_options()
        initialize = start_compiling(traced_initialize, options)
        traced_updates = next(traces)
        _, report = traced_updates.out_info
        options = compiler_options.get_training_options(
            count_bytes(report.snapshot), job.agent.runs_as_one_kernel(job.env)
        )
        run_updates = start_compiling(traced_updates, options)
        score_policy = None
        if (traced_score := next(traces, None)) is not None:
            options = compiler_options.get_scoring_options(options, spec.episode_count)
            score_policy = start_compiling(traced_score, options).result()
    if score_policy is not None:
        _require_scoring_memory(count_program_bytes(score_policy), spec)
    return Programs(
        initialize=initialize.result(),
        run_updates=run_updates.result(),
        score_policy=score_policy,
        state_shapes=_get_sharded_state_shapes(traced_initialize.out_info, spec.mesh),
        snapshot_shapes=report.snapshot,
    )


def estimate_trial_bytes(job: Job, spec: ProgramSpec, trial_count: int) -> float:
    """Estimate the memory for one trial's state and a few copies of its experience.

    Raises:
        MemoryError: One trial, its scoring, or the results of `trial_count` trials cannot fit.
    """
    state = _trace_state_shapes(job, spec)
    experience_bytes = job.agent.num_steps * count_bytes(state.envs.states)
    trial_bytes = 1.2 * count_bytes(state) + 3 * experience_bytes
    remedy = "Use a smaller buffer_size, num_envs or network."
    require_memory(trial_bytes, "Training", remedy, get_device_memory())
    _require_scoring_memory(spec.episode_count * count_bytes(state.envs) / job.agent.num_envs, spec)
    snapshot_bytes = 0
    if trial_count > 1:
        snapshot_bytes = count_bytes(jax.eval_shape(job.agent.get_snapshot, state.agent))
    purpose = f"Keeping the results of {trial_count:,} seeds and settings"
    require_memory(trial_count * (3 * snapshot_bytes + 20_000), purpose, "Use fewer at a time.")
    return float(trial_bytes)


def count_weights(job: Job, spec: ProgramSpec) -> int:
    """Count the array elements in one trial's snapshot."""
    snapshot = jax.eval_shape(job.agent.get_snapshot, _trace_state_shapes(job, spec).agent)
    return sum(leaf.size for leaf in jax.tree.leaves(snapshot))


def _trace_state_shapes(job: Job, spec: ProgramSpec) -> LoopState:
    with trace_for_default_device():
        return _jit_programs(spec).initialize.trace(job, np.zeros(2, np.uint32)).out_info


def _require_scoring_memory(byte_count: float, spec: ProgramSpec) -> None:
    purpose = f"Scoring with eval_episodes={spec.episode_count:,}"
    require_memory(byte_count, purpose, "Use a smaller eval_episodes.", get_device_memory())


def _get_sharded_shapes(tree: PyTree, mesh: Mesh | None, *axis_names: str) -> PyTree:
    """Return the leaves' shapes, sharded over `axis_names` of `mesh` if there is one."""
    sharding = None if mesh is None else NamedSharding(mesh, jax.P(*axis_names))
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree
    )


def _get_sharded_state_shapes(state: LoopState, mesh: Mesh | None) -> LoopState:
    if mesh is None:
        return state
    if TRIAL_AXIS in mesh.axis_names:
        return _get_sharded_shapes(state, mesh, TRIAL_AXIS)
    envs = _get_sharded_shapes(state.envs, mesh, ROW_AXIS)
    return LoopState(
        agent=_get_sharded_shapes(state.agent, mesh),
        envs=envs._replace(seed=_get_sharded_shapes(state.envs.seed, mesh)),
        unfinished=_get_sharded_shapes(state.unfinished, mesh, ROW_AXIS),
        sums=_get_sharded_shapes(state.sums, mesh),
    )


@functools.lru_cache(64)
def _jit_programs(spec: ProgramSpec) -> _JittedPrograms:
    def initialize(job: Job, key: jax.Array) -> LoopState:
        return loop.begin(job, wrap_threefry_key(key), spec.spaces)

    def run_updates(
        job: Job, state: LoopState, update_range: UpdateRange
    ) -> tuple[LoopState, UpdateReport]:
        return loop.run_updates(job, state, update_range, spec.job_axes is not None)

    def score_policy(
        job: Job, policy: Policy, key: jax.Array, discount: jax.Array, max_steps: jax.Array
    ) -> jax.Array:
        batch = Batch(env=job.env, num_envs=spec.episode_count)
        envs = batch.reset(wrap_threefry_key(key))
        is_active = jnp.ones(spec.episode_count, bool)
        _, _, returns, _ = advance_episodes(batch, policy, envs, is_active, max_steps, discount)
        return jnp.asarray(returns.mean())

    sharded_initialize = _shard_instances(_pin_job(initialize), spec.mesh)
    sharded_updates = _shard_instances(_pin_job(run_updates), spec.mesh)
    return _JittedPrograms(
        jax.jit(_map_over_trials(sharded_initialize, spec, 0)),
        jax.jit(_map_over_trials(sharded_updates, spec, 0, None), donate_argnums=1),
        jax.jit(_map_over_trials(_pin_job(score_policy), spec, 0, 0, 0, None)),
    )


def _shard_instances(program: _Program, mesh: Mesh | None) -> _Program:
    """In a data-parallel run, constrain the outputs' shardings, from which XLA splits the work."""
    if mesh is None or ROW_AXIS not in mesh.axis_names:
        return program

    def run_sharded(*arguments: PyTree) -> PyTree:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            result = program(*arguments)
        state, *others = [result] if isinstance(result, LoopState) else result
        shardings = jax.tree.map(lambda leaf: leaf.sharding, _get_sharded_state_shapes(state, mesh))
        state = jax.lax.with_sharding_constraint(state, shardings)
        others = jax.lax.with_sharding_constraint(others, NamedSharding(mesh, jax.P()))
        return (state, *others) if others else state

    return run_sharded


def _map_over_trials(program: _Program, spec: ProgramSpec, *argument_axes: int | None) -> _Program:
    """In a vectorised run, apply `vmap`, with `argument_axes` for the arguments after the job."""
    if spec.job_axes is None:
        return program
    in_axes = (spec.job_axes, *argument_axes)

    def run_trials(job: Job, *arguments: PyTree) -> PyTree:
        job_leaves, structure = jax.tree.flatten(job)

        def run_trial(leaves: tuple[jax.Array, ...], *trial_arguments: PyTree) -> PyTree:
            return program(jax.tree.unflatten(structure, leaves), *trial_arguments)

        mapped = jax.vmap(run_trial, in_axes)
        if spec.mesh is not None:  # trials are independent, so devices do not communicate
            in_specs = jax.tree.map(
                lambda axis: jax.P() if axis is None else jax.P(TRIAL_AXIS),
                in_axes,
                is_leaf=lambda axis: axis is None,
            )
            out_specs = jax.P(TRIAL_AXIS)
            mapped = jax.shard_map(
                mapped, mesh=spec.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
            )
        return mapped(tuple(job_leaves), *arguments)

    return run_trials


def _pin_job(program: _Program) -> _Program:
    """Give the job's version to objects that the agent creates during a trace, such as policies."""

    @functools.wraps(program)
    def run_pinned(job: Job, *arguments: PyTree) -> PyTree:
        with pin_definitions(*job):
            return program(job, *arguments)

    return run_pinned
