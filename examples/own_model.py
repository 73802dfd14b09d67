"""A config file that brings its own task and Flax module.

    compjax sweep examples/own_model.py

The task is a + b for a and b below 30. Sums with both in 12..17 are held out as `ood`, and a
random fifth of the others as `id`. The grid was picked to show an effect of weight decay,
which seeds 5, 6 and 7 show too. It takes about half a minute on two cores.
"""

import flax.linen as nn
import jax
import numpy as np
from ml_collections import ConfigDict

import compjax

NUMBERS = 30


class Adder(nn.Module):
    """Any Linen module from a batch to outputs will do. `train` is passed if it is taken."""

    width: int
    classes: int

    @nn.compact
    def __call__(self, pairs: jax.Array, train: bool) -> jax.Array:
        h = nn.Embed(NUMBERS, self.width)(pairs).reshape(len(pairs), -1)
        h = nn.relu(nn.Dense(self.width)(h))
        h = nn.Dropout(0.1, deterministic=not train)(h)
        return nn.Dense(self.classes)(h)


def get_config() -> ConfigDict:
    """Required."""
    config = compjax.get_config()
    config.grid.seed = (0, 1, 2)
    config.grid.gamma = (0.1, 0.5, 1.0)
    config.grid.weight_decay = (0.0, 0.3)
    config.grid.learning_rate = 1e-2
    config.optimizer.schedule = "cosine"
    config.train.steps = 5000
    config.model.width = 128  # Read below, so it can be overridden or made an axis.
    return config


def get_task(config: ConfigDict) -> compjax.Task:
    """Optional: used in place of `config.task.name`."""
    pairs = np.indices((NUMBERS, NUMBERS)).reshape(2, -1).T
    ood = (pairs.min(axis=1) >= 12) & (pairs.max(axis=1) <= 17)
    test = np.random.default_rng(0).random(len(pairs)) < 0.2

    def split(chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return pairs[chosen], pairs[chosen].sum(axis=1)

    return compjax.Task.from_arrays(
        train=split(~ood & ~test), id=split(~ood & test), ood=split(ood), name="addition"
    )


def get_model(config: ConfigDict, task: compjax.Task) -> nn.Module:
    """Optional: used in place of `config.model.name`."""
    return Adder(width=config.model.width, classes=task.sizes["num_outputs"])
