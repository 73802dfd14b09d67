"""Learning one text among filler, as a `Task`. The scalar `text` chooses it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from compjax.pretrained.tokens import Ids, padded
from compjax.tasks import Task
from compjax.tasks.task import BoundModel, Context

TEXT = "text"


def priming_task(texts: Sequence[Ids], filler: Sequence[Ids], exposures: int, spacing: int) -> Task:
    """Batches of filler, whose first row is the member's text at every `spacing`-th step."""
    rows = padded([*texts, *filler])

    def sample(key: jax.Array, count: int) -> jax.Array:
        drawn = jax.random.choice(key, len(filler), (count,), replace=count > len(filler))
        return jnp.asarray(rows)[len(texts) + drawn]

    def loss(model: BoundModel, tokens: jax.Array, context: Context) -> jax.Array:
        turn, wait = jnp.divmod(context.step, spacing)
        text = jnp.asarray(rows)[context.hyper[TEXT].astype(np.int32)]
        tokens = tokens.at[0].set(jnp.where((wait == 0) & (turn < exposures), text, tokens[0]))
        total, count = _next_token_loss(model, tokens)
        return total.sum() / count.sum()

    def evaluate(model: BoundModel, tokens: jax.Array, context: Context) -> dict[str, jax.Array]:
        total, count = _next_token_loss(model, tokens)
        return {"loss": total / count}

    return Task(
        splits={"train": sample},
        loss=loss,
        evaluate=evaluate,
        inputs=lambda tokens: tokens,
        scalars={TEXT: 0},
        sample_rows=2,
        name="priming",
    )


def _next_token_loss(model: BoundModel, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's summed loss, and the tokens that it is over."""
    following = tokens[:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(
        model(tokens[:, :-1]), jnp.maximum(following, 0)
    )
    return losses.sum(axis=1, where=following >= 0), jnp.maximum((following >= 0).sum(axis=1), 1)
