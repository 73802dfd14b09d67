"""Presets for the Edge Transformer. `docs/edge-tasks.md` has their results and their tuning."""

from ml_collections import ConfigDict

from compjax.presets.defaults import default_config


def relations() -> ConfigDict:
    """The Edge Transformer and its baselines on longer chains of relations; a few minutes."""
    config = common("relations", steps=5000, rate=2e-3)
    config.grid.update(seed=(0, 1, 2, 3), gamma=(0.5,))
    config.grid.axes = {"model.name": ("edge", "relation_updating", "relation")}
    config.model.update(name="edge", width=32, depth=6, heads=4)
    return config


def clutrr() -> ConfigDict:
    """The Edge Transformer on CLUTRR, from 2-4 hops to 10; about ten minutes on two cores."""
    config = common("clutrr", steps=10_000, rate=3e-3)
    config.grid.update(seed=(0, 1, 2), gamma=(0.8,), weight_decay=(0.0,))
    config.model.update(name="edge", width=48, depth=5, eval_depth=7, heads=8, dropout=0.4)
    return config


def cogs_tags() -> ConfigDict:
    """The Edge Transformer on COGS as graph labelling; about twelve minutes on two cores."""
    config = common("cogs_tags", steps=8000, rate=3e-3)
    config.grid.update(seed=(0, 1), gamma=(0.8,))
    config.model.update(name="edge_lexicon_tagger", width=32, depth=3, heads=4, dropout=0.1)
    return config


def scan() -> ConfigDict:
    """The Edge Transformer as an encoder-decoder on SCAN's length split; two seeds."""
    config = common("scan", steps=3000, rate=3e-3)
    config.task.split = "length"
    config.grid.update(seed=(0, 1), gamma=(0.5,))
    config.model.update(name="edge_seq2seq", width=32, depth=3, heads=4)
    config.train.batch_size = config.eval.batch_size = 8
    return config


def cfq() -> ConfigDict:
    """The paper's Edge Transformer for CFQ semantic parsing; for an accelerator."""
    config = common("cfq", steps=100 * 1480, rate=6e-4)
    config.grid.update(seed=(0, 1, 2), weight_decay=(0.0,))
    config.model.update(name="edge_seq2seq", width=256, depth=4, heads=8, dropout=0.1)
    config.optimizer.update(clip_norm=100.0, warmup=1000 / config.train.steps)
    config.train.update(batch_size=64, checkpoint_every=10_000)
    return config


def common(task: str, steps: int, rate: float) -> ConfigDict:
    """What the presets of the Edge Transformer share."""
    config = default_config()
    config.task.name = task
    config.grid.update(weight_decay=(0.1,), learning_rate=(rate,))
    config.optimizer.update(clip_norm=1.0, schedule="linear", warmup=0.1)
    config.train.update(steps=steps, batch_size=32, checkpoint_every=1000)
    config.eval.update(rows=128, batch_size=16)
    return config
