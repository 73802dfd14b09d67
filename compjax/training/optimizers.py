"""The built-in optimisers, as functions of a member's traced values."""

import jax
import jax.numpy as jnp
import optax

from compjax.tasks.task import Hyper
from compjax.training.settings import OptimizerSettings


def make_optimizer(
    settings: OptimizerSettings, steps: int, hyper: Hyper
) -> optax.GradientTransformation:
    """Clipping, then AdamW or SGD. Decay reaches every trained parameter.

    AdamW's decay is decoupled and scaled by the current rate. SGD adds it to the gradient before
    momentum. Both match PyTorch.
    """

    def rate(step: jax.Array) -> jax.Array:
        return hyper.learning_rate * rate_factor(settings, steps, step)

    clip = [optax.clip_by_global_norm(settings.clip_norm)] if settings.clip_norm else []
    if settings.name == "sgd":
        decay = optax.add_decayed_weights(hyper.weight_decay)
        return optax.chain(*clip, decay, optax.sgd(rate, settings.momentum or None))
    adamw = optax.adamw(
        rate, b1=settings.b1, b2=settings.b2, eps=settings.eps, weight_decay=hyper.weight_decay
    )
    return optax.chain(*clip, adamw)


def rate_factor(settings: OptimizerSettings, steps: int, step: jax.Array) -> jax.Array:
    """The share of the peak rate at a step. Optax's own warm-up cannot take a traced peak."""
    warmup = min(round(settings.warmup * steps), steps - 1)
    after = {
        "constant": optax.constant_schedule(1.0),
        "cosine": optax.cosine_decay_schedule(1.0, steps - warmup, settings.end_factor),
        "linear": optax.linear_schedule(1.0, settings.end_factor, steps - warmup),
    }[settings.schedule]
    if not warmup:
        return jnp.asarray(after(step))
    rise = optax.linear_schedule(settings.start_factor, 1.0, warmup)
    return optax.join_schedules([rise, after], [warmup])(step)
