"""The base class of deep agents, which builds their networks and optimisers."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from jaxrl.agents.agent import STATE_VERSION, Agent, Spaces, convert_to_pytree
from jaxrl.agents.deep.action_scaling import create_action_scaling
from jaxrl.agents.deep.batches import average_over_blocks
from jaxrl.agents.deep.features import (
    create_dummy_observation,
    create_observation_moments,
    encode_observations,
)
from jaxrl.agents.deep.networks import ACTIVATIONS, Network
from jaxrl.agents.deep.policy import Head, NetworkPolicy
from jaxrl.agents.deep.torsos import UserNetwork
from jaxrl.backend.fusion import run_as_opaque_call
from jaxrl.core.env import Env
from jaxrl.core.finite_spaces import FiniteSpace
from jaxrl.core.spaces import Box
from jaxrl.core.struct import static
from jaxrl.runtime.array_types import ArrayLike, PyTree
from jaxrl.runtime.validation import require_count, require_known, require_positive


class TrainState(NamedTuple):
    """Parameters, with their optimiser's state and the number of gradient steps taken."""

    params: PyTree
    optimizer_state: optax.OptState
    step_count: jax.Array


class DeepAgent(Agent):
    """The base class of agents that train neural networks.

    Attributes:
        learning_rate: A number, or an Optax schedule over gradient steps.
        anneal: Whether a numeric `learning_rate` decreases linearly to 0 over the run.
        max_grad_norm: The global norm to which each network's gradient is clipped, or None.
        optimizer: A function from a learning rate to an Optax optimiser, by default
            `optax.adam`; or an Optax optimiser, which then determines the learning rate.
        hidden: The widths of the dense layers.
        activation: Their nonlinearity: "tanh", "relu", "swish", "gelu" or "elu".
        network: A Flax module from observations to features, which replaces those layers.
        normalize_observations: Whether every `Box` other than pixels is standardised by its
            running moments.
    """

    learning_rate: float = 1e-3
    anneal: bool = True
    max_grad_norm: float | None = 10.0
    optimizer: Any = static(None)
    hidden: tuple[int, ...] = static((64, 64))
    activation: str = "relu"
    network: Any = None
    normalize_observations: bool = True

    # Version 1 has no image padding, no standardisation of images and no action scaling.
    _state_version: ClassVar[int] = STATE_VERSION

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.hidden, list | tuple):
            raise ValueError(
                f"hidden must list the layers' widths, as in (64, 64), not {self.hidden}."
            )
        for width in self.hidden:
            require_count(width, "Each width in hidden")
        vars(self)["hidden"] = tuple(map(int, self.hidden))
        require_known(self.activation, ACTIVATIONS, "activation")
        if self.max_grad_norm is not None and self.max_grad_norm != math.inf:
            require_positive(self.max_grad_norm, "max_grad_norm")
        if self.network is not None:
            vars(self)["network"] = UserNetwork.from_module(self.network)
        self._validate_optimizer()

    def _validate_optimizer(self) -> None:
        rate: Any = self.learning_rate
        if callable(rate):
            vars(self)["learning_rate"] = convert_to_pytree(rate)
        else:
            require_positive(rate, "learning_rate", allow_zero=True)
        if self.optimizer is None or callable(self.optimizer):
            return
        if not isinstance(self.optimizer, optax.GradientTransformation):
            raise TypeError(
                f"optimizer must come from Optax, such as optax.adamw, not {self.optimizer!r}."
            )
        if callable(rate) or (isinstance(rate, numbers.Real) and rate != type(self).learning_rate):
            raise ValueError(
                "optimizer is an Optax instance with a fixed rate, so learning_rate would change "
                "nothing. Give a function of the rate, such as optimizer=optax.adamw."
            )

    def select_state_version(self, version: int) -> Self:
        if version == self._state_version:
            return self
        agent_class: type = type(self)
        agent: Self = object.__new__(_create_versioned_class(agent_class, version))
        vars(agent).update(vars(self))
        return agent

    def validate_action_space(self, env: Env, allow_continuous: bool = True) -> None:
        """Raise `ValueError` unless the actions are finite or, if allowed, a `Box` of floats."""
        space = env.action_space
        name = type(self).__name__
        if isinstance(space, FiniteSpace):
            return
        if not (isinstance(space, Box) and space.dtype.kind == "f"):
            raise ValueError(
                f"{name} needs an action_space of Discrete, Fields or a Box of floats, "
                f"not {space!r}."
            )
        if not allow_continuous:
            raise ValueError(
                f"{name} needs finite actions, but action_space is continuous: {space!r}. "
                "Use SAC or PPO."
            )

    def create_network(self, output_size: int, **options: Any) -> Network:
        """Return this agent's architecture. `options` override fields of the `Network`."""
        torso = None if self.network is None else self.network.torso
        defaults: Any = {"hidden": () if torso else self.hidden, "activation": self.activation}
        pads_images = self._state_version > 1
        return Network(output_size, torso=torso, pads_images=pads_images, **defaults | options)

    def create_policy(
        self, key: jax.Array, spaces: Spaces, head: Head, **options: Any
    ) -> NetworkPolicy:
        """Return a randomly initialised policy. `options` are passed to `create_network`."""
        observations, actions, masked = spaces
        moments = create_observation_moments(
            observations, self.normalize_observations, normalize_images=self._state_version > 1
        )
        scales_actions = head == "gaussian" and self._state_version > 1
        size = actions.size if isinstance(actions, FiniteSpace) else math.prod(actions.shape)
        network = self.create_network(2 * size if head == "squashed" else size, **options)
        dummy_observation = create_dummy_observation(observations)
        features = encode_observations(observations, moments, dummy_observation)
        return NetworkPolicy(
            network=network,
            params=network.init(key, self.network, features),
            observation_space=observations,
            action_space=actions,
            head=head,
            moments=moments,
            value_scale=jnp.float32(0) if head == "q" else None,
            action_scaling=create_action_scaling(actions) if scales_actions else None,
            masked=masked,
        )

    def create_train_state(self, params: PyTree) -> TrainState:
        """Return `params` with an initial optimiser state."""
        step_count = jnp.int32(0)
        return TrainState(params, self._create_optimizer(step_count, 0.0).init(params), step_count)

    def apply_gradient_step[Batch, Auxiliary](
        self,
        train_state: TrainState,
        compute_loss: Callable[[PyTree, Batch], tuple[jax.Array, Auxiliary]],
        batch: Batch,
        progress: jax.Array,
    ) -> tuple[TrainState, Auxiliary]:
        """Take one optimiser step.

        Args:
            train_state: The parameters and the optimiser state.
            compute_loss: A function of the parameters and a batch that returns the loss and
                auxiliary values. All must be means over the batch, which may be split into blocks.
            batch: Arrays [B, ...].
            progress: The completed fraction of the run, for annealing.

        Returns:
            The new `train_state`, and the auxiliary values.
        """
        params, optimizer_state, step_count = train_state
        compute_gradients = jax.grad(compute_loss, has_aux=True)
        gradients, auxiliary = average_over_blocks(
            lambda block: compute_gradients(params, block), batch
        )

        def apply_gradients() -> TrainState:
            optimizer = self._create_optimizer(step_count, progress)
            updates, new_state = optimizer.update(gradients, optimizer_state, params)
            new_params = optax.apply_updates(params, updates)
            return TrainState(new_params, new_state, optax.safe_increment(step_count))

        return run_as_opaque_call(apply_gradients), auxiliary

    def _create_optimizer(
        self, step_count: jax.Array, progress: ArrayLike
    ) -> optax.GradientTransformation:
        rate: Any = self.learning_rate
        rate = rate(step_count) if callable(rate) else rate * (1 - progress * self.anneal)
        optimizer = self.optimizer or optax.adam
        if callable(optimizer):
            optimizer = optimizer(jnp.asarray(rate, jnp.float32))
        if self.max_grad_norm is not None:
            optimizer = optax.chain(optax.clip_by_global_norm(self.max_grad_norm), optimizer)
        # Adam is elementwise, so it can update one concatenated vector in a few kernels.
        return optimizer if self.optimizer else optax.flatten(optimizer)


@functools.cache
def _create_versioned_class(agent_class: type, version: int) -> type:
    """Return a subclass with this state version, which as a field would change job fingerprints."""
    namespace = {"__module__": agent_class.__module__, "_state_version": version}
    return type(agent_class.__name__, (agent_class,), namespace)
