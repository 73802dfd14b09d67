"""The preset for sentences from the grammar."""

from ml_collections import ConfigDict

from compjax.presets.defaults import default_config


def grammar() -> ConfigDict:
    """English to logical forms, with PPs on subjects held out; minutes on two cores."""
    config = default_config()
    config.task.update(name="grammar", target="logical_form", lexicon_share=0.25, longest=18)
    config.task.update(train_rows=40_000, id_rows=1000, ood_rows=4000, scrub_rows=4000)
    config.task.update(hint_rows=1500)
    config.model.update(name="transformer_seq2seq", form="classic", width=64, depth=2, heads=4)
    config.grid.update(seed=(0, 1), weight_decay=(0.1,), learning_rate=(3e-3,))
    config.optimizer.update(clip_norm=1.0, schedule="linear", warmup=0.1)
    config.train.update(steps=4000, batch_size=32, checkpoint_every=1000)
    config.eval.update(every=1000, rows=256, batch_size=64)
    return config
