"""Presets for the anchor task. The paper is arXiv 2501.08537; its settings are from its code."""

import math

from ml_collections import ConfigDict

from compjax.presets.defaults import default_config


def small() -> ConfigDict:
    """The three phases on a 5-token anchor task: 18 members, under a minute on two cores.

    The size and the grid were picked to show the phases; `docs/anchor.md` confirms them on
    other seeds.
    """
    config = default_config()
    config.grid.update(seed=(0, 1, 2), gamma=(0.3, 0.5, 0.8), weight_decay=(0.01, 1.0))
    config.grid.learning_rate = (2e-3,)
    config.task.name = "anchor"
    config.model.update(name="transformer", width=64, depth=2)
    config.optimizer.update(clip_norm=1.0, schedule="cosine", warmup=0.1, end_factor=0.05)
    config.train.update(steps=1500, batch_size=64, checkpoint_every=500)
    return config


def paper_s() -> ConfigDict:
    """The paper's 2-layer, single-head, post-norm model (2.7M parameters); for an accelerator."""
    config = _paper(nominal_rows=900_000, warmup_epochs=10, decay_epochs=200, peak=2.5e-4)
    config.grid.update(gamma=(0.2, 0.5, 0.8), weight_decay=(0.01,))
    config.model.update(width=400, depth=2, heads=1, head_size=200, mlp_width=1200)
    config.model.update(norm="post", activation="relu", bias=False)
    return config


def paper_g() -> ConfigDict:
    """The paper's 10-layer GPT-2-style model (33M parameters) and grid; for an accelerator."""
    config = _paper(nominal_rows=200_000, warmup_epochs=50, decay_epochs=1000, peak=3e-5)
    config.grid.gamma = (0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8)
    config.grid.weight_decay = (0.0, 0.01, 0.1, 1.0)
    config.model.update(width=640, depth=10, heads=10, mlp_width=1280, norm="pre_query")
    # Both projections into the residual stream have σ = width ** -γ / √(2 · depth).
    config.init.overrides = {"*/out/kernel": {"fan_in": 640, "scale": 1 / math.sqrt(20)}}
    return config


def _paper(nominal_rows: int, warmup_epochs: int, decay_epochs: int, peak: float) -> ConfigDict:
    config = default_config()
    train_type, test_type = math.ceil(9 * nominal_rows / 160), math.ceil(nominal_rows / 160)
    config.task.update(name="anchor", length=9, max_key=99, modulus=9, vocab_size=201)
    config.task.update(train_rows=14 * train_type, id_rows=14 * test_type)
    config.task.ood_rows = 2 * (train_type + test_type)
    config.model.update(name="transformer", max_length=20, bias_init="uniform")
    config.grid.update(seed=(0, 1, 2), learning_rate=(peak,))

    epochs, per_epoch = warmup_epochs + decay_epochs, config.task.train_rows // 2048
    config.optimizer.update(clip_norm=1.0, schedule="cosine", warmup=warmup_epochs / epochs)
    config.optimizer.update(start_factor=1e-5 / peak, end_factor=1e-5 / peak)
    config.train.update(steps=epochs * per_epoch, batch_size=2048, checkpoint_every=10_000)
    config.eval.update(every=1000, rows=2048, batch_size=2048)
    config.checkpoint.weights_only = True
    return config
