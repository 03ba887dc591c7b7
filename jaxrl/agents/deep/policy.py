"""The policy of a deep agent."""

import re
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.deep.action_scaling import ActionScaling
from jaxrl.agents.deep.distributions import (
    Categorical,
    Gaussian,
    SquashedGaussian,
    convert_to_actions,
    mask_scores,
)
from jaxrl.agents.deep.features import Moments, encode_observations, list_subspaces
from jaxrl.agents.deep.networks import Network
from jaxrl.core.finite_spaces import FiniteSpace
from jaxrl.core.policy import Policy
from jaxrl.core.policy_inputs import refresh_policy
from jaxrl.core.spaces import Space
from jaxrl.core.states import States
from jaxrl.core.struct import static
from jaxrl.core.trees import list_named_leaves
from jaxrl.formats.archive import Arrays, Header
from jaxrl.runtime.array_types import Array, ArrayLike, PyTree

_TABULATION_BLOCK_SIZE = 4096

Head = Literal["q", "categorical", "gaussian", "squashed"]


class NetworkPolicy(Policy):
    """A network with its parameters and its normaliser. It is greedy unless `sample` is set.

    Attributes:
        network: The architecture.
        observation_space: The space of the inputs.
        head: The meaning of the outputs: action values, logits, or the mean and log standard
            deviation of a Gaussian, which "squashed" passes through tanh.
        params: The parameters of `network`.
        moments: The normaliser of each array in an observation.
        value_scale: The reward that corresponds to an action value output of 1.
        action_scaling: The affine map of a Gaussian head whose action bounds are wide.
        sample: Whether actions are sampled.
        masked: Whether the problem's legal actions vary between states.
        legal: The masks [S, A] of legal actions, if they vary and are few enough to store.
        states: The states that index `legal`.
    """

    network: Network = static()
    observation_space: Space = static()
    head: Head
    params: PyTree
    moments: list[Moments | None]
    value_scale: Array | None = None
    action_scaling: ActionScaling | None = None
    sample: bool = False
    masked: bool = False
    legal: Array | None = None
    states: States | None = None

    saved_kind: ClassVar = "network_policy"

    def encode_observations(self, obs: PyTree) -> PyTree:
        """Return the network's inputs for observations [B, ...]."""
        return encode_observations(self.observation_space, self.moments, obs)

    def compute_outputs(self, obs: PyTree) -> jax.Array:
        """Return the network's outputs [B, K] for observations [B, ...]."""
        return self.network.apply(self.params, self.encode_observations(obs))

    def create_distribution(self, outputs: jax.Array, legal: Array | None) -> Any:
        """Return the `Categorical`, `Gaussian` or `SquashedGaussian` for `outputs` [..., K]."""
        if self.head in ("q", "categorical"):
            return Categorical(mask_scores(outputs, legal))
        if self.head == "squashed":
            return SquashedGaussian(*jnp.split(outputs, 2, axis=-1))
        normal = Gaussian(*jnp.split(outputs, 2, axis=-1))
        if self.action_scaling is None:
            return normal
        return self.action_scaling.transform_distribution(normal)

    def update_normalizer(self, obs: PyTree) -> Self:
        """Return the policy with observations [..., *shape] added to its `moments`."""
        pairs = zip(self.moments, jax.tree.leaves(obs), strict=True)
        return self.replace(moments=[moments and moments.add_values(x) for moments, x in pairs])

    @property
    def stochastic(self) -> bool:
        """Whether actions are sampled. Action values define no distribution to sample from."""
        return self.sample and self.head != "q"

    def act(
        self, key: jax.Array, obs: PyTree, legal: Array | None = None, time: ArrayLike = 0
    ) -> jax.Array:
        outputs = self.compute_outputs(jax.tree.map(lambda x: jnp.asarray(x)[None], obs))[0]
        distribution = self.create_distribution(outputs, legal)
        raw_action = distribution.sample(key) if self.stochastic else distribution.mode()
        return convert_to_actions(self.action_space, raw_action)

    def __call__(
        self,
        obs: PyTree = None,
        /,
        *,
        key: jax.Array | None = None,
        legal: Array | None = None,
        **fields: Any,
    ) -> Any:
        """Select the action for one observation.

        Args:
            obs: The observation, without a batch axis.
            key: A random key with which to sample the action. Without it the action is greedy.
            legal: The mask [A] of legal actions, if they vary and the policy does not store them.
            **fields: The fields of a finite observation by name, in place of `obs`.

        Returns:
            The label of a finite action, or the array of a continuous one.

        Raises:
            ValueError: If `obs` or `legal` is invalid, or a required `key` or `legal` is missing.
        """
        policy = self.single()
        if key is None and policy.stochastic:
            raise ValueError("This policy has sample=True, but key is None: give a key.")
        obs, legal = policy._parse_inputs(fields or obs, legal)
        policy = policy._remove_legal_table(sample=key is not None)
        action = np.asarray(_select_action(policy, key, obs, legal))
        is_finite = isinstance(self.action_space, FiniteSpace)
        return self.action_space.label(action) if is_finite else action

    def q(self, obs: PyTree = None, /, *, legal: Array | None = None, **fields: Any) -> np.ndarray:
        """Return the action values that DQN or PQN learned for one observation.

        Args:
            obs: The observation, without a batch axis.
            legal: The mask [A] of legal actions, if they vary and the policy does not store them.
            **fields: The fields of a finite observation by name, in place of `obs`.

        Returns:
            The values [A], which are -inf for illegal actions.

        Raises:
            ValueError: If the policy has no action values, or `obs` or `legal` is invalid.
        """
        if self.head != "q":
            raise ValueError(
                f"Only the policies of DQN and PQN hold action values; this has head={self.head!r}."
            )
        policy = self.single()
        obs, legal = policy._parse_inputs(fields or obs, legal)
        batch = jax.tree.map(lambda x: x[None], obs)
        outputs = _compute_outputs(policy._remove_legal_table(), batch)
        values: np.ndarray = np.asarray(outputs)[0] * policy.value_scale
        return values if legal is None else np.where(legal, values, -np.inf)

    def choices(self, obs: Array, legal: Array) -> np.ndarray:
        blocks = np.array_split(obs, -(-len(obs) // _TABULATION_BLOCK_SIZE))
        policy = self._remove_legal_table()
        outputs = np.concatenate([_compute_outputs(policy, block) for block in blocks])
        scores = np.where(legal, outputs, -np.inf).astype(np.float64)
        if not self.stochastic:
            return np.asarray(scores.argmax(1), np.int32)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        return np.asarray(weights / weights.sum(1, keepdims=True))

    def _remove_legal_table(self, **changes: Any) -> Self:
        """Return the policy without `legal` and `states`, which the device does not need."""
        policy = self.replace(legal=None, states=None, **changes)
        return refresh_policy(policy, self.observation_space)

    def _parse_inputs(self, obs: PyTree, legal: Array | None) -> tuple[PyTree, Array | None]:
        """Return a user's observation as validated arrays, and its mask of legal actions."""
        obs = _parse_observation(self.observation_space.parts, obs, "obs")
        if legal is not None:
            legal = np.asarray(legal, bool)
            if legal.shape != (getattr(self.action_space, "size", None),) or not legal.any():
                raise ValueError(
                    "legal must be a mask [A] over finite actions, not all False; got shape "
                    f"{list(legal.shape)} with {legal.sum()} True, for {self.action_space!r}."
                )
        elif self.states is not None and self.legal is not None:
            legal = self.legal[self.states.index(self.states.space.label(obs))]
            if not legal.any():
                raise ValueError(f"No action is legal in {self.states.space.describe(obs)}.")
        elif self.masked:
            raise ValueError("The legal actions vary in this problem: give their mask as `legal`.")
        return obs, legal

    def require_observations(self, space: Space) -> None:
        """Raise `ValueError` unless `space` matches, ignoring the bounds of each `Box`."""
        expected = self.observation_space
        # A loaded policy has tuples in place of containers other than dicts and named tuples.
        has_same_names = _list_key_names(expected) in ([], _list_key_names(space))
        if _list_input_signatures(space) != _list_input_signatures(expected) or not has_same_names:
            raise ValueError(f"The policy observes {expected!r}, the problem gives {space!r}.")

    def to_saved(self) -> tuple[Header, Arrays]:
        from jaxrl.agents.deep.saving import serialize_network_policy

        return serialize_network_policy(self)

    def __repr__(self) -> str:
        total_size = sum(x.size for x in jax.tree.leaves(self.params))
        weight_count = total_size // np.prod(self.batch_shape)
        mode = "sampling" if self.stochastic else "greedy"
        batch = f", batch_shape={self.batch_shape}" if self.batch_shape else ""
        return f"Policy({mode}, {weight_count:,.0f} weights{batch})"


@jax.jit
def _select_action(
    policy: NetworkPolicy, key: jax.Array, obs: PyTree, legal: jax.Array | None
) -> jax.Array:
    return policy.act(key, obs, legal)


@jax.jit
def _compute_outputs(policy: NetworkPolicy, obs: PyTree) -> jax.Array:
    return policy.compute_outputs(obs)


def _list_input_signatures(space: Space) -> list[FiniteSpace | tuple[int, ...]]:
    return [part if isinstance(part, FiniteSpace) else part.shape for part in list_subspaces(space)]


def _list_key_names(space: Space) -> list[str]:
    paths = [path for path, _ in list_named_leaves(space.parts, "")]
    return [name for path in paths for name in re.findall(r"[^\W\d]\w*", path)]


def _parse_observation(spaces: PyTree, value: PyTree, name: str) -> PyTree:
    """Convert `value` to arrays that match a space or a pytree of spaces."""
    if isinstance(spaces, FiniteSpace):
        return np.asarray(spaces.parse(value, "state"), np.int32)
    if isinstance(spaces, Space):
        array = np.asarray(value)
        if array.shape != spaces.shape or array.dtype.kind not in "biuf":
            is_batch = array.ndim > len(spaces.shape) and array.shape[1:] == spaces.shape
            hint = " For a batch, use jax.vmap of policy.act." * is_batch
            raise ValueError(
                f"{name} must be numbers of shape {list(spaces.shape)}, "
                f"not {array.dtype}{list(array.shape)}.{hint}"
            )
        if np.isnan(array).any():
            raise ValueError(f"{name} holds NaN.")
        return array.astype(np.float32)
    # A loaded policy has tuples in place of the user's containers, so children match by position.
    subspaces, _ = jax.tree.flatten(spaces, is_leaf=lambda part: part is not spaces)
    children, structure = jax.tree.flatten(value, is_leaf=lambda part: part is not value)
    is_dict = type(spaces) is dict
    has_same_keys = not is_dict or (isinstance(value, dict) and value.keys() == spaces.keys())
    if len(children) != len(subspaces) or not has_same_keys or children[0] is value:
        paths = ", ".join(path for path, _ in list_named_leaves(spaces, name))
        raise ValueError(f"The observation must have the parts {paths}.")
    names = (f"{name}[{key!r}]" for key in (sorted(spaces) if is_dict else range(len(children))))
    return jax.tree.unflatten(structure, map(_parse_observation, subspaces, children, names))
