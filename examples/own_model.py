"""A config file that brings its own task and Flax module.

    compjax sweep examples/own_model.py

The task is a + b for a and b below 30. Sums with both in 12..17 are held out as `ood`, and a
random fifth of the others as `id`. It takes about half a minute on two cores.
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
    config.grid.gamma = (0.1, 0.8)
    config.grid.weight_decay = (0.0, 1.0)
    config.grid.learning_rate = 1e-2
    config.optimizer.schedule = "cosine"
    config.train.steps = 2000
    config.model.width = 64  # Read below, so it can be overridden or made an axis.
    return config


def get_task(config: ConfigDict) -> compjax.Task:
    """Optional: used in place of `config.task.name`."""
    pairs = np.indices((NUMBERS, NUMBERS)).reshape(2, -1).T
    ood = ((pairs >= 12) & (pairs <= 17)).all(axis=1)
    test = np.random.default_rng(0).random(len(pairs)) < 0.2
    rows = {"train": pairs[~ood & ~test], "id": pairs[~ood & test], "ood": pairs[ood]}
    train, id_, ood_ = ((x, x.sum(axis=1)) for x in rows.values())
    return compjax.Task.from_arrays(train=train, id=id_, ood=ood_, name="addition")


def get_model(config: ConfigDict, task: compjax.Task) -> nn.Module:
    """Optional: used in place of `config.model.name`."""
    return Adder(width=config.model.width, classes=task.sizes["num_outputs"])
