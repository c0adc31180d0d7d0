"""One network for every baseline: convolutions, dense layers, and heads for each action."""

from __future__ import annotations

import math
from typing import NamedTuple

import gin
import jax
import jax.numpy as jnp
from flax import linen as nn

from offline_replay.errors import UsageError

_INITIALIZERS = {
    "xavier": nn.initializers.xavier_uniform(),  # Dopamine's for DQN
    "rainbow": nn.initializers.variance_scaling(1 / math.sqrt(3), "fan_in", "uniform"),
}
_COSINES = 64  # the length of IQN's embedding of a quantile level


class Output(NamedTuple):
    values: jax.Array  # (batch, actions, heads or levels)
    features: jax.Array  # the last hidden layer


@gin.configurable(
    module="offline_replay.training.networks", denylist=["num_actions", "heads", "parent", "name"]
)
class OfflineNetwork(nn.Module):
    """By default the Nature network. Each convolution is (filters, kernel, stride)."""

    num_actions: int
    heads: int = 1
    convolutions: tuple[tuple[int, int, int], ...] = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
    padding: str = "SAME"
    hidden: tuple[int, ...] = (512,)
    initializer: str = "xavier"
    # If set, the first layer sees the newest frame, and the changes between frames times this.
    # It can express the same functions, but finds small moving objects in far fewer updates.
    motion_gain: float | None = None

    @nn.compact
    def __call__(self, states: jax.Array, levels: jax.Array | None = None) -> Output:
        """With `levels`, of shape (batch, n), gives IQN's values at those quantile levels."""
        if self.initializer not in _INITIALIZERS:
            raise UsageError(f"OfflineNetwork.initializer must be one of {list(_INITIALIZERS)}.")
        init = _INITIALIZERS[self.initializer]
        x = states / 255.0 if states.dtype == jnp.uint8 else states.astype(jnp.float32)
        if self.convolutions:
            if x.ndim < 4 or min(x.shape[1:3]) < self.convolutions[0][1]:
                raise UsageError(
                    f"Observations of shape {x.shape[1:-1]} are not images. Add cartpole.gin, "
                    "or bind OfflineNetwork.convolutions = () and JaxDQNAgent.stack_size = 1."
                )
            x = x.reshape(*x.shape[:3], -1)
        for depth, (filters, size, stride) in enumerate(self.convolutions):
            shape = (size, size, x.shape[-1], filters)
            kernel = self.param(f"conv{depth}_kernel", init, shape)
            bias = self.param(f"conv{depth}_bias", nn.initializers.zeros, (filters,))
            if depth == 0 and self.motion_gain is not None:
                kernel = _on_changes(kernel, states.shape[-1], self.motion_gain)
            by_tiles = depth == 0 and jax.default_backend() == "cpu"
            x = nn.relu(convolve(x, kernel, stride, self.padding, by_tiles) + bias)
        x = x.reshape(len(x), -1)

        widths = list(self.hidden)
        if not self.convolutions and widths:  # The first layer stands in for the convolutions.
            x = nn.relu(nn.Dense(widths.pop(0), kernel_init=init, name="encoder")(x))
        if levels is not None:
            cosines = jnp.cos(jnp.pi * jnp.arange(1, _COSINES + 1) * levels[..., None])
            embed = nn.Dense(x.shape[-1], kernel_init=init, name="levels")
            x = x[:, None] * nn.relu(embed(cosines))
        for depth, width in enumerate(widths):
            x = nn.relu(nn.Dense(width, kernel_init=init, name=f"hidden{depth}")(x))
        values = nn.Dense(self.num_actions * self.heads, kernel_init=init, name="output")(x)
        if levels is not None:
            return Output(values.swapaxes(1, 2), x)
        return Output(values.reshape(len(x), self.num_actions, self.heads), x)


def _on_changes(kernel: jax.Array, stack_size: int, gain: float) -> jax.Array:
    """The kernel on frames that equals `kernel` on their changes. This costs no pass over them."""
    changes = gain * (jnp.eye(stack_size, k=1) - jnp.eye(stack_size))
    inputs = changes.at[-1, -1].set(1.0)
    by_frame = kernel.reshape(-1, stack_size, kernel.shape[-1])
    return jnp.einsum("pif,ij->pjf", by_frame, inputs).reshape(kernel.shape)


def convolve(
    images: jax.Array, kernel: jax.Array, stride: int, padding: str, by_tiles: bool
) -> jax.Array:
    """A strided convolution. `by_tiles` gives the same result, with a faster gradient on CPU."""
    size, _, channels, filters = kernel.shape
    strides = (stride, stride)
    if not by_tiles or size != 2 * stride or any(side % stride for side in images.shape[1:3]):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(images, kernel, strides, padding, None, None, layout)

    # Each window covers 2 x 2 tiles of side `stride`. One matrix product gives what each tile
    # adds in each of the four places that it can have in a window.
    margins = jax.lax.padtype_to_pads(images.shape[1:3], (size, size), strides, padding)
    images = jnp.pad(images, [(0, 0), *margins, (0, 0)])
    count, rows, columns = len(images), images.shape[1] // stride, images.shape[2] // stride
    tiles = images.reshape(count, rows, stride, columns, stride * channels).swapaxes(2, 3)
    corners = kernel.reshape(2, stride, 2, stride, channels, filters).transpose(1, 3, 4, 0, 2, 5)
    parts = tiles.reshape(count * rows * columns, -1) @ corners.reshape(-1, 4 * filters)
    parts = parts.reshape(count, rows, columns, 4, filters)
    return parts[:, :-1, :-1, 0] + parts[:, :-1, 1:, 1] + parts[:, 1:, :-1, 2] + parts[:, 1:, 1:, 3]
