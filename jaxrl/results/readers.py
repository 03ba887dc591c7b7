"""Reading saved files, with a reader for each saved kind of policy."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxrl.core.policy import Policy, TablePolicy
from jaxrl.core.policy_arrays import PolicyArrays
from jaxrl.formats.archive import Arrays, Header, read_archive
from jaxrl.formats.files import DamagedFileError, PathLike
from jaxrl.models.mdp import MDP
from jaxrl.models.pomdp import POMDP
from jaxrl.models.saving import read_user_model
from jaxrl.planning.pomdp.policy import BeliefPolicy
from jaxrl.runtime.validation import require_known

# Builds an object from a header and arrays. Some readers also take `network`.
type Reader = Callable[..., Any]


def _read_table_policy(header: Header, arrays: Arrays, network: Any = None) -> Policy:
    if network is not None:
        raise ValueError("The policy is a table, so it takes no `network`. Omit that argument.")
    return TablePolicy.from_saved(header, arrays)


def _read_network_policy(header: Header, arrays: Arrays, network: Any = None) -> Policy:
    from jaxrl.agents.deep.saving import deserialize_network_policy  # Flax is slow to import

    return deserialize_network_policy(header, arrays, network)


POLICY_READERS: dict[str, Reader] = {
    "policy": _read_table_policy,
    "network_policy": _read_network_policy,
    "policy_arrays": PolicyArrays.from_saved,
    "belief_policy": BeliefPolicy.from_saved,
}


def read_saved_file(path: PathLike, readers: Mapping[str, Reader], params: dict[str, Any]) -> Any:
    """Read an `.npz` file that jaxrl saved, or a model from a user's arrays.

    Args:
        path: The file to read.
        readers: The reader for each value of the header's `kind`.
        params: Fields to replace in a model, or the `network` of a policy or run.

    Raises:
        DamagedFile: The file is truncated or lacks an entry.
        ValueError: The contents or `params` are invalid.
    """
    header, arrays = read_archive(path)
    try:
        if not header:
            return read_user_model(MDP, arrays, params)
        require_known(header["kind"], readers, "kind of file")
        has_network = header["kind"] in ("network_policy", "run")
        options = {"network": params.pop("network", None)} if has_network else {}
        saved = readers[header["kind"]](header, arrays, **options)
        if params and not isinstance(saved, MDP | POMDP):
            raise ValueError(f"A saved {header['kind']} takes no parameters; got {list(params)}.")
        return saved.replace(**params) if params else saved
    except KeyError as error:
        raise DamagedFileError(f"{path} is damaged: it lacks {error}.") from None
    except (ValueError, TypeError) as error:
        error_type = DamagedFileError if isinstance(error, DamagedFileError) else ValueError
        raise error_type(f"{path}: {error}") from None
