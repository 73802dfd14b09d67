"""The presets for a user's own graphs. `docs/own-graphs.md` has their results."""

from ml_collections import ConfigDict

from compjax.presets.edge import common


def graphs() -> ConfigDict:
    """A composition table on your own labelled graphs: --config.task.data=DIR."""
    config = common("graphs", steps=1000, rate=0.05)
    config.grid.update(seed=(0, 1), weight_decay=(0.0,))
    config.model.name = "composition"
    # Under Adam a rule that only repeats another grows as fast as a needed one, unless it costs.
    config.penalty.name = "l2"
    config.train.batch_size = 64
    return config


def with_edge_transformer() -> ConfigDict:
    """The Edge Transformer on your own labelled graphs; slower, and not limited to chains."""
    config = common("graphs", steps=6000, rate=1e-3)
    config.grid.update(seed=(0, 1), gamma=(0.8,), weight_decay=(0.0,))
    config.model.update(name="edge", width=64, depth=4, heads=4, dropout=0.2)
    return config
