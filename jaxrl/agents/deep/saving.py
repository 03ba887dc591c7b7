"""Serialisation of a network policy as a JSON header and named arrays.

Every saved key is a string literal here or in `networks`, so renaming a field changes no file.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.deep.action_scaling import ActionScaling, create_action_scaling
from jaxrl.agents.deep.features import (
    Moments,
    create_dummy_observation,
    create_observation_moments,
    encode_observations,
    is_image,
    list_subspaces,
)
from jaxrl.agents.deep.networks import ACTIVATIONS, Network
from jaxrl.agents.deep.policy import NetworkPolicy
from jaxrl.agents.deep.torsos import Torso, UserNetwork
from jaxrl.core.finite_spaces import deserialize_space
from jaxrl.core.keys import create_key
from jaxrl.core.states import States
from jaxrl.formats.archive import Arrays, Header
from jaxrl.formats.files import DamagedFileError
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_known

_PARAMS_PREFIX = "params/"
_TORSO_PREFIX = "params/torso/"
_SAME_NETWORK_REMEDY = "Give the module that the policy was trained with as `network`."


def serialize_network_policy(policy: NetworkPolicy) -> tuple[Header, Arrays]:
    """Return the header and the arrays of `policy`, which omit only the code of a user's module."""
    network = policy.network
    subspace_moments = zip(list_subspaces(policy.observation_space), policy.moments, strict=True)
    header = {
        "observations": policy.observation_space.to_json(),
        "actions": policy.action_space.to_json(),
        "network": {
            "outputs": network.output_size,
            "hidden": network.hidden,
            "activation": network.activation,
            "gain": network.gain,
            "layer_norm": network.layer_norm,
            "dueling": network.dueling,
            "log_std": network.log_std,
            "pads_images": network.pads_images,
            "torso": network.torso is not None,
        },
        "normalized": any(policy.moments),
        "normalized_images": any(moments and is_image(part) for part, moments in subspace_moments),
        "scaled_actions": policy.action_scaling is not None,
        "weight_names": network.torso and network.torso.weight_names,
        "head": policy.head,
        "sample": policy.sample,
        "masked": policy.masked,
        "batch_shape": policy.batch_shape,
    }
    learned_arrays = jax.tree.leaves(policy.replace(legal=None, states=None))
    arrays = dict(zip(_list_array_keys(policy), learned_arrays, strict=True))
    tables: Any = {"legal": policy.legal}
    tables["states/subset"] = None if policy.states is None else policy.states.subset
    return header, arrays | {key: table for key, table in tables.items() if table is not None}


def deserialize_network_policy(
    header: Header, arrays: Arrays, network: Any = None
) -> NetworkPolicy:
    """Restore a policy from the result of `serialize_network_policy`.

    Args:
        header: The saved header.
        arrays: The saved arrays.
        network: The user's module, if the policy was trained with one.

    Returns:
        The policy, with NumPy arrays.

    Raises:
        ValueError: If `network` or the shape of an array does not match the header.
        DamagedFile: If an array is not finite, or the mask of legal actions has the wrong shape.
    """
    if header["network"]["torso"] != (network is not None):
        raise ValueError(
            "The policy was trained with a custom module: give the same one as `network`."
            if network is None
            else "The policy has a built-in network, so it takes no `network`."
        )
    user_network = None if network is None else UserNetwork.from_module(network)
    batch_shape = tuple(header["batch_shape"])
    if user_network and (saved_names := header.get("weight_names")):
        arrays = _match_weight_names(arrays, saved_names, user_network.torso.weight_names or [])

    template = _create_template(header, user_network)
    expected_leaves, structure = jax.tree.flatten(template)
    leaves = [
        _read_array(arrays, key, batch_shape + expected.shape, expected.dtype)
        for key, expected in zip(_list_array_keys(template), expected_leaves, strict=True)
    ]
    policy: NetworkPolicy = jax.tree.unflatten(structure, leaves)
    saved_count = sum(key.startswith(_PARAMS_PREFIX) for key in arrays)
    if saved_count != (expected_count := len(jax.tree.leaves(policy.params))):
        raise ValueError(
            f"The file has {saved_count} arrays of weights, but the network has {expected_count}."
        )
    if "legal" not in arrays:
        return policy
    space: Any = policy.observation_space
    states = States(space=space, subset=arrays.get("states/subset"))
    state_count = space.size if states.subset is None else states.subset.shape[len(batch_shape)]
    expected_shape = (*batch_shape, state_count, policy.action_space.size)
    if arrays["legal"].shape != expected_shape:
        raise DamagedFileError(
            f"legal is damaged: it has shape {list(arrays['legal'].shape)}, "
            f"not {list(expected_shape)}."
        )
    return policy.replace(legal=arrays["legal"], states=states)


def _list_array_keys(policy: NetworkPolicy) -> list[str]:
    """Return the saved key of each leaf other than `legal` and `states`, in pytree order."""

    def format_params_key(path: jax.tree_util.KeyPath, _: PyTree) -> str:
        return _PARAMS_PREFIX + jax.tree_util.keystr(path, simple=True, separator="/")

    def name_moments(index: int) -> Moments:
        prefix: Any = f"moments/{index}/"
        return Moments(count=prefix + "count", mean=prefix + "mean", variance=prefix + "variance")

    prefix: Any = "action_scaling/"
    scaling_keys = ActionScaling(offset=prefix + "offset", log_scale=prefix + "log_scale")
    keys = policy.replace(
        params=jax.tree.map_with_path(format_params_key, policy.params),
        moments=[moments and name_moments(index) for index, moments in enumerate(policy.moments)],
        value_scale=None if policy.value_scale is None else "value_scale",
        action_scaling=policy.action_scaling and scaling_keys,
        legal=None,
        states=None,
    )
    return jax.tree.leaves(keys)


def _deserialize_network(fields: Header, torso: Torso | None) -> Network:
    require_known(fields["activation"], ACTIVATIONS, "activation")
    return Network(
        output_size=fields["outputs"],
        hidden=tuple(fields["hidden"]),
        activation=fields["activation"],
        gain=fields["gain"],
        layer_norm=fields["layer_norm"],
        dueling=fields["dueling"],
        log_std=fields["log_std"],
        pads_images=fields.get("pads_images", False),
        torso=torso,
    )


def _create_template(header: Header, user_network: UserNetwork | None) -> NetworkPolicy:
    """Return the policy that `header` describes, with the shape and dtype of each array."""
    network = _deserialize_network(header["network"], user_network.torso if user_network else None)
    observations = deserialize_space(header["observations"])
    actions = deserialize_space(header["actions"])

    def create_policy() -> NetworkPolicy:
        moments = create_observation_moments(
            observations, header["normalized"], header.get("normalized_images", False)
        )
        dummy_observation = create_dummy_observation(observations)
        features = encode_observations(observations, moments, dummy_observation)
        return NetworkPolicy(
            network=network,
            observation_space=observations,
            action_space=actions,
            head=header["head"],
            params=network.init(create_key(0), user_network, features),
            moments=moments,
            value_scale=jnp.float32(1) if header["head"] == "q" else None,
            action_scaling=create_action_scaling(actions) if header.get("scaled_actions") else None,
            sample=header["sample"],
            masked=header["masked"],
            batch_shape=tuple(header["batch_shape"]),
        )

    template: NetworkPolicy = jax.eval_shape(create_policy)
    return template


def _read_array(arrays: Arrays, key: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if key.startswith(_TORSO_PREFIX) and key not in arrays:
        raise ValueError(f"The file lacks {key}. {_SAME_NETWORK_REMEDY}")
    array = arrays[key]
    if array.shape != shape:
        raise ValueError(
            f"{key} has shape {list(array.shape)}, but the network needs {list(shape)}."
        )
    if not np.isfinite(array).all():
        raise DamagedFileError(f"{key} is damaged: it holds numbers that are not finite.")
    return np.asarray(array, dtype)


def _match_weight_names(arrays: Arrays, saved_names: list[str], names: list[str]) -> Arrays:
    """Return `arrays` with an NNX module's weights renumbered in the order of `names`."""
    if set(saved_names) != set(names):
        raise ValueError(
            f"The network's weights differ by name. Only the file has "
            f"{sorted({*saved_names} - {*names})}, and only the network has "
            f"{sorted({*names} - {*saved_names})}. {_SAME_NETWORK_REMEDY}"
        )
    weights = {name: arrays[f"{_TORSO_PREFIX}{index}"] for index, name in enumerate(saved_names)}
    return arrays | {f"{_TORSO_PREFIX}{index}": weights[name] for index, name in enumerate(names)}
