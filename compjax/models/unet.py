"""A conditional U-Net that denoises images.

Shape letters: B batch, H and W the sides, C channels, K concepts, D the width of a level.
"""

from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange, reduce

from compjax.errors import at_least, require
from compjax.models.sites import Site

_GROUPS, _FREQUENCIES = 4, 8


class UNet(nn.Module):
    """Maps `{"image": (B, H, W, C), "time": (B,), "concepts": (B, K, values)}` to `(B, H, W, C)`.

    Each concept passes a two-layer MLP of its own. On the way up, their sum multiplies the
    features, and an embedding of the time (0 to 1) is added, as in the code of arXiv 2501.08537.
    The input gains two channels of coordinates.

    Sites: `condition`, `down_0`, `down_1`, ..., `middle`, ..., `up_1`, `up_0`, `output`.

    Attributes:
        width: Channels at full resolution. Each level below has twice as many.
        depth: How often the image is halved.
    """

    width: int = 16
    depth: int = 2

    def __post_init__(self) -> None:
        at_least("model", self, width=_GROUPS, depth=1)
        require(self.width % _GROUPS == 0, f"model.width must be a multiple of {_GROUPS}")
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: Mapping[str, jax.Array]) -> jax.Array:
        require(
            isinstance(inputs, Mapping) and {"image", "time", "concepts"} <= inputs.keys(),
            "the U-Net takes {'image': ..., 'time': ..., 'concepts': ...}; use task.name=concepts",
        )
        image_BHWC, concepts = inputs["image"], inputs["concepts"]
        require(
            not any(side % 2**self.depth for side in image_BHWC.shape[1:3]),
            f"images of shape {image_BHWC.shape[1:]} cannot be halved {self.depth} times; "
            "lower model.depth",
        )
        # Every level's channels are a slice of one vector.
        widths = [self.width << level for level in range(self.depth)]
        each = (
            _embed(concepts[:, k], sum(widths), f"concept_{k}") for k in range(concepts.shape[1])
        )
        scale = Site(name="condition")(jnp.stack(list(each)).sum(axis=0))
        angles = jnp.outer(inputs["time"], jnp.pi * jnp.arange(1, _FREQUENCIES + 1) / 2)
        waves = jnp.hstack([jnp.sin(angles), jnp.cos(angles)]).astype(image_BHWC.dtype)
        shift = _embed(waves, sum(widths), "time")

        h, skips = _with_coordinates(image_BHWC), []
        for level, width in enumerate(widths):
            skips.append(Site(name=f"down_{level}")(_conv(h, width, f"down_{level}_conv")))
            h = reduce(skips[-1], "b (h 2) (w 2) d -> b h w d", "mean")
        h = _conv(h, 2 * widths[-1], "middle_conv")
        h = Site(name="middle")(h + _conv(h, 2 * widths[-1], "middle_again"))
        for level, width in reversed(list(enumerate(widths))):
            h = nn.Dense(4 * width, name=f"up_{level}_spread")(h)
            h = rearrange(h, "b h w (i j d) -> b (h i) (w j) d", i=2, j=2) + skips[level]
            own = slice(sum(widths[:level]), sum(widths[: level + 1]))
            h = h * scale[:, None, None, own] + shift[:, None, None, own]
            h = Site(name=f"up_{level}")(_conv(h, width, f"up_{level}_conv"))
        return Site(name="output")(nn.Conv(image_BHWC.shape[-1], (3, 3), name="head")(h))


def _embed(x: jax.Array, features: int, name: str) -> jax.Array:
    return nn.Dense(features, name=f"{name}_out")(nn.gelu(nn.Dense(features, name=f"{name}_in")(x)))


def _conv(x: jax.Array, channels: int, name: str) -> jax.Array:
    x = nn.Conv(channels, (3, 3), name=name)(x)
    return nn.gelu(nn.GroupNorm(_GROUPS, epsilon=1e-5, name=f"{name}_norm")(x))


def _with_coordinates(image_BHWC: jax.Array) -> jax.Array:
    axes = (jnp.linspace(-1, 1, side, dtype=image_BHWC.dtype) for side in image_BHWC.shape[1:3])
    grid = jnp.stack(jnp.meshgrid(*axes, indexing="ij"), axis=-1)
    return jnp.concatenate([image_BHWC, jnp.broadcast_to(grid, (len(image_BHWC), *grid.shape))], -1)
