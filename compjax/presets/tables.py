"""The config of `diagnose`, which brings its own task."""

from ml_collections import ConfigDict

from compjax.presets.defaults import default_config


def diagnosis() -> ConfigDict:
    """18 MLPs on one-hot components, with two hidden layers like the kernel theory's."""
    config = default_config()
    config.grid.update(seed=(0, 1, 2), gamma=(0.4, 0.7, 1.0), weight_decay=(0.01, 1.0))
    config.grid.learning_rate = (3e-3,)
    config.model.name = "one_hot_mlp"
    config.optimizer.update(clip_norm=1.0, schedule="cosine", warmup=0.05)
    config.train.update(steps=2000, batch_size=128, checkpoint_every=1000)
    config.checkpoint.weights_only = True
    return config
