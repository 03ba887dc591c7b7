"""Checks of a user's environment or policy that run once for each definition, before it is used."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Var, jaxprs_in_params

from jaxrl.backend.compiler_options import host_jit
from jaxrl.core.env import Env, FiniteEnv, Outcome
from jaxrl.core.expansion import find_outcome_faults, list_outcomes
from jaxrl.core.finite_spaces import FiniteSpace, get_fields
from jaxrl.core.introspection.faults import TERMINATED_MESSAGE
from jaxrl.core.introspection.purity import require_traceable_semantics
from jaxrl.core.introspection.user_code import is_builtin_class
from jaxrl.core.keys import create_key
from jaxrl.core.policy import FunctionPolicy
from jaxrl.core.trees import remove_weak_types
from jaxrl.runtime.array_types import PyTree

# Outcomes in one call.
_BLOCK_OUTCOMES = 2**12
# Outcomes in the screening of the whole space or a sample of it.
_SCREENED_OUTCOMES = 2**20
# Calls in the search that decides whether a faulty state is reachable.
_MAX_SEARCH_CALLS = 2**13
# Samples that approximate the outcomes of a hand-written `step`.
_STEP_DRAWS = 8
_MAX_CACHED_CHECKS = 4096


@dataclasses.dataclass
class _CheckCache:
    """The checks that one definition has passed, and `_branches_on_real_parameters` once known."""

    passed: set[Hashable] = dataclasses.field(default_factory=set)
    branches_on_reals: bool | None = None


def validate_model(env: FiniteEnv) -> None:
    """Raise an error for mistakes in `start`, `outcomes` and `legal` that a trace would hide."""
    if not is_builtin_class(type(env)) and "model" not in (passed := _get_cache(env).passed):
        require_traceable_semantics(_call_model_methods, env)
        passed.add("model")


def validate_sampler(env: Env) -> None:
    """Raise an error for hidden mistakes in `reset` and `step`, and for reachable faults."""
    if is_builtin_class(type(env)):
        return
    passed = _get_cache(env).passed
    if "sampler" not in passed:
        flags: list[PyTree] = []
        require_traceable_semantics(functools.partial(_call_sampler_methods, flags), env)
        if any(isinstance(flag, float) and flag not in (0, 1) for flag in flags):
            raise ValueError(f"{type(env).__name__}.step returns {TERMINATED_MESSAGE}.")
        passed.add("sampler")
    if isinstance(env, FiniteEnv):
        require_no_reachable_faults(env, 64 if jax.enable_x64.value else 32)


def validate_policy(policy: FunctionPolicy) -> None:
    """Raise an error for mistakes in a policy's function that a trace would hide."""
    if "policy" not in (passed := _get_cache(policy).passed):
        obs = jax.eval_shape(policy.observation_space.sample, create_key(0))
        require_traceable_semantics(policy.choose, obs)
        passed.add("policy")


def require_no_reachable_faults(env: FiniteEnv, integer_bits: int) -> None:
    """Raise a `ValueError` if a reachable step faults with integers of this width. See `faults`."""
    leaves = jax.tree.leaves(env)
    if is_builtin_class(type(env)) or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return
    cache = _get_cache(env)
    if cache.branches_on_reals is None:
        cache.branches_on_reals = False
        with _trace_leniently():
            cache.branches_on_reals = _branches_on_real_parameters(env)
    check = (integer_bits, *(_summarize_leaf(leaf, cache.branches_on_reals) for leaf in leaves))
    if check in cache.passed:
        return
    with _trace_leniently():
        _screen_states(env, integer_bits)
    if len(cache.passed) >= _MAX_CACHED_CHECKS:
        cache.passed.clear()
    cache.passed.add(check)


@contextlib.contextmanager
def _trace_leniently() -> Iterator[None]:
    # A definition that cannot be traced here is reported by the caller's own trace, if at all.
    untraceable = (TypeError, AttributeError, NotImplementedError, jax.errors.UnexpectedTracerError)
    with jax.core.eval_context(), jax.enable_x64(True), contextlib.suppress(*untraceable):
        yield


def _summarize_leaf(leaf: PyTree, branches_on_reals: bool) -> Hashable:
    """Return the part of a parameter's value on which faults can depend."""
    if _has_dtype(leaf, np.floating) and not branches_on_reals:
        # Real parameters often change between calls, and only a probability of 0 can mask a fault.
        return None if np.ndim(leaf) else (float(leaf) == 0, float(leaf) == 1)
    return hash(np.asarray(leaf).tobytes()) if _has_dtype(leaf, np.number, np.bool_) else None


def _branches_on_real_parameters(env: FiniteEnv) -> bool:
    state = env.observation_space.element(np.zeros((), np.int32))
    traced = jax.make_jaxpr(lambda env: (env.start_table(), _list_steps(env, state)))(env)
    return _reaches_discrete_value(traced.jaxpr, traced.jaxpr.invars)


def _reaches_discrete_value(jaxpr: Jaxpr, sources: Iterable[Var]) -> bool:
    """Whether an integer or a boolean depends on one of the real `sources`."""
    dependents = {source for source in sources if _has_dtype(source.aval, np.floating)}
    for equation in jaxpr.eqns:
        is_dependent = [isinstance(x, Var) and x in dependents for x in equation.invars]
        if not any(is_dependent):
            continue
        reals = [x for x in equation.outvars if _has_dtype(x.aval, np.floating)]
        nested = list(jaxprs_in_params(equation.params))
        if not nested and len(reals) < len(equation.outvars):
            return True
        for inner in nested:
            # A loop may move any input to any other, so only a call's inputs are told apart.
            is_call = equation.primitive.name in ("jit", "custom_jvp_call")
            inputs = itertools.compress(inner.invars, is_dependent) if is_call else inner.invars
            if _reaches_discrete_value(inner, inputs):
                return True
        dependents.update(reals)
    return False


def _has_dtype(value: PyTree, *kinds: type) -> bool:
    dtype = value.dtype if hasattr(value, "dtype") else type(value)
    return any(jax.dtypes.issubdtype(dtype, kind) for kind in kinds)


def _get_cache(definition: Env | FunctionPolicy) -> _CheckCache:
    """An edit to the definition changes its pytree structure."""
    leaves, structure = jax.tree.flatten(definition)
    return _get_cache_by_structure(structure, tuple(getattr(leaf, "shape", ()) for leaf in leaves))


@functools.lru_cache(256)
def _get_cache_by_structure(*key: Hashable) -> _CheckCache:
    return _CheckCache()


def _call_model_methods(env: FiniteEnv) -> None:
    spaces = env.observation_space, env.action_space
    state, action = (space.element(jnp.zeros((), int)) for space in spaces)
    env.start_table()
    env.legal_actions(state)
    env.outcome_table(state, action)
    env.post_decision_element(state, action)


def _call_sampler_methods(flags: list[PyTree], env: Env) -> None:
    state = remove_weak_types(env.reset(create_key(0)), "state")
    env.observe(state)
    env.legal_actions(state)
    flags.append(env.step(create_key(0), state, env.action_space.sample(create_key(0)))[2])


def _list_steps(env: FiniteEnv, state: jax.Array) -> tuple[Outcome, jax.Array]:
    """`list_outcomes`, or draws [A, K] from a hand-written `step`."""
    if type(env).step is FiniteEnv.step:
        return list_outcomes(env, state)
    states = env.observation_space
    actions = env.action_space

    def sample_outcome(action: jax.Array, key: jax.Array) -> Outcome:
        next_state, reward, terminated = env.step(key, states.unpack(state), action)
        return Outcome(1.0, states.pack(next_state), reward, jnp.asarray(terminated, bool))

    all_actions = actions.element(jnp.arange(actions.size, dtype=jnp.int32))
    keys = jax.random.split(create_key(0), _STEP_DRAWS)
    outcomes = jax.vmap(jax.vmap(sample_outcome, (None, 0)), (0, None))(all_actions, keys)
    legal = env.legal_actions(state)
    return outcomes, jnp.ones(actions.size, bool) if legal is None else legal


@host_jit(static_argnums=2)
def _expand_block(env: FiniteEnv, states: jax.Array, integer_bits: int) -> PyTree:
    """For states [B, ...]: fault codes [B, A], their messages, successors, and which can follow."""

    def expand_state(state: jax.Array) -> PyTree:
        (outcomes, legal), codes, messages = find_outcome_faults(
            lambda: _list_steps(env, state), integer_bits
        )
        is_successor = (outcomes.probability > 0) & ~outcomes.terminated & legal[:, None]
        is_successor &= env.observation_space.contains(outcomes.state)
        codes = jnp.zeros(len(legal), np.int32) if codes is None else codes.max(-1)
        return codes, messages, outcomes.state, is_successor

    return jax.vmap(expand_state)(states)


def _screen_states(env: FiniteEnv, integer_bits: int) -> None:
    space = env.observation_space
    first = space.element(np.zeros((), np.int32))
    outcome_count = math.prod(jax.eval_shape(_list_steps, env, first)[0].probability.shape)
    if outcome_count > _SCREENED_OUTCOMES:
        return
    block_size = min(space.size, max(1, _BLOCK_OUTCOMES // outcome_count))
    env = jax.device_put(env)

    def expand_states(states: np.ndarray) -> tuple[str | None, np.ndarray]:
        """A description of the first fault, and the successors [N, ...]."""
        block = np.resize(states, (block_size, *space.shape)).astype(np.int32)
        codes, messages, successors, is_successor = _expand_block(env, block, integer_bits)
        fault = None
        if (codes := np.asarray(codes)).any():
            state, action = np.argwhere(codes)[0]
            label = env.action_space.describe(env.action_space.element(action))
            fault = (
                f"In state {space.describe(block[state])}, action {label}: a step with "
                f"{integer_bits}-bit integers depends on {messages[codes[state, action]]}."
            )
        return fault, np.asarray(successors)[np.asarray(is_successor)]

    sample = _sample_states(space, _SCREENED_OUTCOMES // outcome_count)
    faults = (
        expand_states(sample[i : i + block_size])[0] for i in range(0, len(sample), block_size)
    )
    if (sampled_fault := next(filter(None, faults), None)) is None:
        return
    start = jax.device_get(jax.jit(FiniteEnv.start_table)(env))
    successors = start.state[start.probability > 0]
    visited: set[tuple[int, ...]] = set()
    queue: list[tuple[int, ...]] = []
    for _ in range(_MAX_SEARCH_CALLS):
        rows = successors.reshape(len(successors), math.prod(space.shape)).tolist()
        discovered = set(map(tuple, rows)) - visited
        visited |= discovered
        queue.extend(discovered)
        if not queue:
            return
        fault, successors = expand_states(np.array(queue[-block_size:]))
        if fault:
            raise ValueError(fault)
        del queue[-block_size:]
        if len(visited) > _SCREENED_OUTCOMES:
            break
    # Undecided. Other faults are usual in unreachable states, such as impossible boards.
    if "overflow" in sampled_fault:
        raise ValueError(
            f"{sampled_fault} If that state is unreachable, narrow the range of states."
        )


def _sample_states(space: FiniteSpace, count: int) -> np.ndarray:
    """All states, or `count` random ones in which each field is often at an end of its range."""
    if space.size <= count:
        return np.asarray(space.element(np.arange(space.size)))
    generator = np.random.default_rng(0)
    columns = [
        generator.integers(-field.size // 2, 2 * field.size, count).clip(0, field.size - 1)
        + field.start
        for field in get_fields(space).values()
    ]
    return np.stack(columns, -1).reshape(count, *space.shape)
