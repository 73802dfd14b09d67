"""A small ConvNet adds two MNIST digits: `compjax sweep examples/digit_addition.py`."""

from ml_collections import ConfigDict

import compjax


def get_config() -> ConfigDict:
    config = compjax.get_config()
    config.task.update(name="addition", inputs="mnist", train_rows=5000, rows_per_cell=20)
    config.model.update(name="convnet", width=8, mlp_width=128)
    config.grid.update(seed=(0, 1), learning_rate=3e-3)
    config.optimizer.update(schedule="linear", warmup=0.05)
    config.train.update(steps=600, batch_size=32)
    config.eval.update(rows=128, batch_size=32)
    return config
