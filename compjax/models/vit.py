"""A Vision Transformer, at the sizes of arXiv 2405.16391."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange

from compjax.models.blocks import Block, View
from compjax.models.convolutional import checked_images
from compjax.models.parts import Dropout, check_options, linear, norm
from compjax.models.sites import Site


class ViT(nn.Module):
    """Maps images `(B, H, W, channels)` to `(B, num_outputs)`, read from a class token.

    Sides that are not a multiple of `patch` are padded with zeros. The class token comes last,
    and the last block computes only that position.

    Sites: `input` (the embedded patches), those of `Transformer` under each `block_i/`, `final`
    and `output`.

    Attributes:
        num_outputs: Classes, or regression targets.
        patch: Side of a patch, in pixels.
        width: Size of the residual stream.
        depth: Pre-norm blocks.
        heads: Attention heads.
        head_size: Size of a head.
        mlp_width: Hidden units of each MLP.
        dropout: Rate on the embeddings and on each residual branch.
    """

    num_outputs: int
    patch: int = 8
    width: int = 256
    depth: int = 4
    heads: int = 6
    head_size: int = 64
    mlp_width: int = 256
    dropout: float = 0.1

    def __post_init__(self) -> None:
        check_options(self, patch=1, width=1, depth=1, heads=1, head_size=1, mlp_width=1)
        super().__post_init__()

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        images = checked_images(self, images, smallest=1)
        margins = [(0, -side % self.patch) for side in images.shape[1:3]]
        images = jnp.pad(images, [(0, 0), *margins, (0, 0)])
        patches = rearrange(
            images, "b (y p) (x q) c -> b (y x) (p q c)", p=self.patch, q=self.patch
        )
        h = linear(patches, self.width, "zeros", "patches")
        small = nn.initializers.normal(0.02)
        token = self.param("cls", small, (1, self.width))
        h = jnp.concatenate([h, jnp.broadcast_to(token, (len(h), 1, self.width))], axis=1)
        h += self.param("positions", small, h.shape[1:])[None]
        h = Dropout(self.dropout, deterministic=not train)(Site(name="input")(h))
        sizes = (self.heads, self.head_size, self.mlp_width)
        for i in range(self.depth):
            block = Block(*sizes, "pre", "gelu", "zeros", self.dropout, train, name=f"block_{i}")
            h = block(h, View(), last=1 if i == self.depth - 1 else None)
        h = Site(name="final")(norm(h[:, -1], "final_norm"))
        return Site(name="output")(linear(h, self.num_outputs, "zeros", "head"))
