"""Configs: the defaults, the presets, and users' own files and overrides."""

from collections.abc import Callable

from ml_collections import ConfigDict

from compjax.errors import unknown
from compjax.presets import anchor, concepts, edge, grammar, graphs, sequences, table, workflows
from compjax.presets.defaults import default_config

__all__ = ["get_config"]

# The first line of each function's docstring is its entry in `compjax presets`.
PRESETS: dict[str, Callable[[], ConfigDict]] = {
    "sequences": sequences.sequences,
    "graphs": graphs.graphs,
    "graphs_edge": graphs.with_edge_transformer,
    "table": table.table,
    "anchor": anchor.small,
    "anchor_paper_s": anchor.paper_s,
    "anchor_paper_g": anchor.paper_g,
    "concepts": concepts.concepts,
    "edge": edge.relations,
    "clutrr": edge.clutrr,
    "cogs_tags": edge.cogs_tags,
    "scan": edge.scan,
    "cfq": edge.cfq,
    "grammar": grammar.grammar,
}
# The configs of functions that bring their own task and model.
_OF_WORKFLOWS = {
    "masks": workflows.masks,
    "priming": workflows.priming,
    "retrieval": workflows.retrieval,
    "diagnosis": workflows.diagnosis,
}


def get_config(name: str | None = None) -> ConfigDict:
    """A new, locked config.

    Args:
        name: A preset, as `compjax presets` lists them. Without one, the defaults, for your own
            task and model. `"masks"`, `"priming"`, `"retrieval"` and `"diagnosis"` are those of
            `find_subnetworks`, `prime`, `tune_retriever` and `diagnose`.

    Raises:
        InputError: If there is no such preset.
    """
    if name is None:
        return default_config()
    if name in _OF_WORKFLOWS:
        return _OF_WORKFLOWS[name]()
    if name not in PRESETS:
        raise unknown("preset", name, PRESETS)
    return PRESETS[name]()
