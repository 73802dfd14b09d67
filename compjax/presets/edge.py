"""Presets for the Edge Transformer."""

from ml_collections import ConfigDict

from compjax.presets.defaults import default_config


def relations() -> ConfigDict:
    """The Edge Transformer against its baseline on longer chains of relations; a few minutes."""
    config = default_config()
    config.task.name = "relations"
    config.grid.update(seed=(0, 1, 2, 3), gamma=(0.5,), weight_decay=(0.1,), learning_rate=(2e-3,))
    config.grid.axes = {"model.name": ("edge", "relation")}
    config.model.update(name="edge", width=32, depth=6, heads=4)
    config.optimizer.update(clip_norm=1.0, schedule="linear", warmup=0.1)
    config.train.update(steps=5000, batch_size=32, checkpoint_every=1000)
    config.eval.update(rows=128, batch_size=64)
    return config
