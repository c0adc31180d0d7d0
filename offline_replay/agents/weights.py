"""Trees of weights as arrays with names, such as "online/encoder/params/conv0_kernel"."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from offline_replay.errors import DatasetError, UsageError
from offline_replay.system.arrays import Array

Weights = Any  # a tree of arrays: one module's variables, or several modules' by name
_OF_ENCODER = re.compile(r"conv\d+_\w+|torso/.*")

copy_of = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))


def name_of(path: Any) -> str:
    """The name of the array at a path of JAX's."""
    return str(jax.tree_util.keystr(path, simple=True, separator="/"))


def names_in(tree: Any) -> list[str]:
    """The names of all the arrays in a tree."""
    return [name_of(path) for path, _ in jax.tree_util.tree_leaves_with_path(tree)]


def to_arrays(tree: Any) -> dict[str, Array]:
    """NumPy copies of the arrays in a tree, by name."""
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return {name_of(path): np.array(_numbers_of(leaf)) for path, leaf in leaves}


def from_arrays(arrays: Mapping[str, Array], like: Any, source: object, remedy: str) -> Any:
    """A tree with the names, shapes and dtypes of `like`, and the values of `arrays`.

    Raises:
        DatasetError: If an array is missing or has another shape. It names `source` and `remedy`.
    """

    def restored(path: Any, leaf: Any) -> Any:
        name = name_of(path)
        numbers = _numbers_of(leaf)
        shape = np.shape(numbers)
        if name not in arrays or arrays[name].shape != shape:
            raise DatasetError(source, f"it has no array {name} of shape {shape}", remedy)
        values = _on_device(arrays[name], jnp.result_type(numbers))
        if _is_key(leaf):
            return jax.random.wrap_key_data(values, impl=jax.random.key_impl(leaf))
        return values

    return jax.tree_util.tree_map_with_path(restored, like)


def are_finite(tree: Any) -> bool:
    """Whether no array in a tree holds NaN or infinity."""
    return all(np.isfinite(np.asarray(leaf, np.float32)).all() for leaf in jax.tree.leaves(tree))


def online_weights(arrays: Mapping[str, Array]) -> Weights:
    """The tree of online weights among a checkpoint's arrays."""
    online = {name: _on_device(arrays[name]) for name in arrays if name.startswith("online/")}
    return traverse_util.unflatten_dict(online, sep="/").get("online", {})


def arrays_of(network: str, names: Collection[str]) -> dict[str, str]:
    """Those of `names` that belong to a network, each under its name within that network.

    A network is an entry of `Objective.networks`, or a submodule of the only one. Of a lone
    OfflineNetwork, "encoder" is what `OfflineNetwork.encoder()` would hold.
    """
    is_single = any(name.startswith("params/") for name in names)
    found = {}
    encoder = {}
    for name in names:
        if is_single:
            collection, _, path = name.partition("/")
            owner, _, inner = path.partition("/")
            if _OF_ENCODER.fullmatch(path):
                encoder[name] = name
        else:
            owner, _, path = name.partition("/")
            collection, _, inner = path.partition("/")
        if owner == network and inner:
            found[f"{collection}/{inner}"] = name
    if not found and network == "encoder":
        return encoder
    return found


def require_arrays_of(network: str, names: Collection[str], setting: str) -> dict[str, str]:
    """As `arrays_of`. If there are none, raises a UsageError that blames `setting`."""
    found = arrays_of(network, names)
    if not found:
        raise UsageError(
            f"{setting} names {network!r}, and the networks with weights are {networks_in(names)}. "
            "Name one of those, or return a dict of modules from the objective's networks()."
        )
    return found


def networks_in(names: Collection[str]) -> list[str]:
    """The networks that `arrays_of` finds among `names`."""
    candidates = {"encoder"}
    for name in names:
        candidates.update(name.split("/")[:2])
    return sorted(network for network in candidates if arrays_of(network, names))


def matching_names(
    networks: Sequence[str] | None, ours: Collection[str], theirs: Collection[str], source: object
) -> tuple[dict[str, str], set[str]]:
    """Pairs our arrays with another run's, for some `networks` or, with None, for all.

    Returns:
        Their name for each of ours, which is "" if they have none, and the names of their arrays
        in those networks that we have no place for.

    Raises:
        DatasetError: If the other run, `source`, lacks one of the networks.
        UsageError: If we lack one.
    """
    if networks is None:
        return {name: name for name in ours}, set(theirs) - set(ours)
    pairs = {}
    offered: set[str] = set()
    for network in networks:
        their_arrays = arrays_of(network, theirs)
        if not their_arrays:
            remedy = f"Choose init_networks from {networks_in(theirs)}"
            raise DatasetError(source, f"it has no network named {network!r}", remedy)
        for inner_name, name in require_arrays_of(network, ours, "init_networks").items():
            pairs[name] = their_arrays.get(inner_name, "")
        offered.update(their_arrays.values())
    return pairs, offered - set(pairs.values())


def _on_device(array: Array, dtype: Any = None) -> jax.Array:
    """A copy of `array`. `jnp.array` would compile a program for each shape."""
    return jax.device_put(np.array(array, dtype))


def _numbers_of(leaf: Any) -> Any:
    if _is_key(leaf):
        return jax.random.key_data(leaf)
    return leaf


def _is_key(leaf: Any) -> bool:
    """Some of Optax's transformations keep a random key in their state."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
