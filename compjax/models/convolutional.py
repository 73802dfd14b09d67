"""The ConvNet and the ResNet of arXiv 2405.16391, over images `(B, H, W, channels)`."""

import flax.linen as nn
import jax

from compjax.errors import at_least, require
from compjax.models.sites import Site

_HE = nn.initializers.variance_scaling(2.0, "fan_in", "normal")


class ConvNet(nn.Module):
    """Four unpadded 5×5 convolutions, a 2×2 max pool and two dense layers; gives `(B, outputs)`.

    Each convolution is followed by a ReLU, and then by batch norm.

    Sites: `input`, `conv_0` to `conv_3` (after the ReLU), `hidden_0`, `hidden_1`, `output`.

    Attributes:
        num_outputs: Classes, or regression targets.
        width: Channels of the first two convolutions; the others have twice as many.
        mlp_width: Units of the first dense layer; the second has twice as many.
        batch_norm: Whether to normalise after each convolution.
    """

    num_outputs: int
    width: int = 32
    mlp_width: int = 512
    batch_norm: bool = True

    def __post_init__(self) -> None:
        at_least("model", self, width=1, mlp_width=1)
        super().__post_init__()

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        h = Site(name="input")(checked_images(self, images, smallest=18))
        for i, factor in enumerate((1, 1, 2, 2)):
            conv = nn.Conv(
                factor * self.width, (5, 5), padding="VALID", kernel_init=_HE, name=f"layer_{i}"
            )
            h = Site(name=f"conv_{i}")(nn.relu(conv(h)))
            if self.batch_norm:
                h = _batch_norm(h, train, f"norm_{i}")
        h = nn.max_pool(h, (2, 2), (2, 2)).reshape(len(h), -1)
        for i, factor in enumerate((1, 2)):
            h = nn.Dense(factor * self.mlp_width, kernel_init=_HE, name=f"dense_{i}")(h)
            h = Site(name=f"hidden_{i}")(nn.relu(h))
        return Site(name="output")(nn.Dense(self.num_outputs, kernel_init=_HE, name="head")(h))


class ResNet(nn.Module):
    """A 3×3 stem, four stages of basic blocks and an average pool; gives `(B, num_outputs)`.

    Each stage after the first halves the image and doubles the channels.

    Sites: `input`, `stem`, `stage_0` to `stage_3`, `final` (pooled), `output`.

    Attributes:
        num_outputs: Classes, or regression targets.
        width: Channels of the first stage.
        depth: Blocks in each stage.
    """

    num_outputs: int
    width: int = 16
    depth: int = 2

    def __post_init__(self) -> None:
        at_least("model", self, width=1, depth=1)
        super().__post_init__()

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        h = Site(name="input")(checked_images(self, images, smallest=1))
        h = Site(name="stem")(nn.relu(_normed_conv(h, self.width, 3, 1, train, "stem")))
        for stage in range(4):
            for i in range(self.depth):
                stride = 2 if stage and not i else 1
                h = _BasicBlock(self.width << stage, stride, name=f"block_{stage}_{i}")(h, train)
            h = Site(name=f"stage_{stage}")(h)
        h = Site(name="final")(h.mean(axis=(1, 2)))
        return Site(name="output")(nn.Dense(self.num_outputs, name="head")(h))


class _BasicBlock(nn.Module):
    channels: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        h = nn.relu(_normed_conv(x, self.channels, 3, self.stride, train, "first"))
        h = _normed_conv(h, self.channels, 3, 1, train, "second")
        if self.stride > 1:
            x = _normed_conv(x, self.channels, 1, self.stride, train, "shortcut")
        return nn.relu(x + h)


def checked_images(model: nn.Module, images: jax.Array, smallest: int) -> jax.Array:
    """The images, with a channel axis added to `(B, H, W)`."""
    require(
        images.ndim in (3, 4) and min(images.shape[1:3]) >= smallest,
        f"the {type(model).__name__} takes images of shape (batch, height, width, channels) with "
        f"sides of at least {smallest}, not {images.shape}; use such inputs, or another model",
    )
    return images[..., None] if images.ndim == 3 else images


def _normed_conv(
    x: jax.Array, channels: int, size: int, stride: int, train: bool, name: str
) -> jax.Array:
    conv = nn.Conv(
        channels,
        (size, size),
        stride,
        size // 2,
        use_bias=False,
        kernel_init=_HE,
        name=f"{name}_conv",
    )
    return _batch_norm(conv(x), train, f"{name}_norm")


def _batch_norm(x: jax.Array, train: bool, name: str) -> jax.Array:
    return nn.BatchNorm(not train, momentum=0.9, name=name)(x)
