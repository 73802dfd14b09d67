"""From base runs to one table: each network, at each checkpoint, under each mask and erasure."""

import functools

import numpy as np
import pandas as pd

import compjax
from compjax import analysis
from compjax.analysis.scrubbing import SiteReader, chosen_shapes
from compjax.ops.decoding import PAD
from compjax.tasks.grammar import grammar_corpus
from compjax.tasks.rows import take_rows
from experiments.study import Runs, Scale
from experiments.subnetworks import sweeps

_KEPT = ["step", "seed", "network", "concept", "erased", "rank", "density", "test", "gen", "probe"]


def measure(runs: Runs, scale: Scale, dynamics: bool = True) -> pd.DataFrame:
    """`network` is `base`, `subnetwork` or a control; `probe` is a probe's loss over chance."""
    return pd.concat(
        _measure(run, scale, dynamics).assign(run=name, **_names(run)) for name, run in runs.items()
    )


def _names(run: compjax.Run) -> dict[str, str]:
    return {name: run.config["task"][name] for name in ("held_out", "target")}


def _measure(run: compjax.Run, scale: Scale, dynamics: bool) -> pd.DataFrame:
    # Before a sixteenth of training, the model solves next to nothing.
    steps = [step for step in run.steps if step >= run.steps[-1] / (16 if dynamics else 1)]
    members = run.results[run.results.status == "ok"]
    found = compjax.find_subnetworks(
        [run.snapshot(member, step) for step in steps for member in members.member],
        run.path.with_name(f"{run.path.name}_masks"),
        split="gen",
        parameters=sweeps.MASKED,
        config=sweeps.masks(scale),
        report=False,
    )
    scores = found.scores.assign(concept="none", erased="nothing")
    names = {"unmasked": "base", "learned": "subnetwork", "random": "random mask"}
    scores["network"] = scores["mask"].replace(names).where(~scores.untrained, "untrained")
    tables = [scores[~scores.untrained | (scores["mask"] == "learned")]]

    concepts = grammar_corpus(run.config["task"]).concepts()
    concept = f"dependency:{_names(run)['held_out']}"
    trained = scores[~scores.untrained]
    last = trained.base_step == steps[-1]
    scrub = functools.partial(
        compjax.scrub, found.run, sites=sweeps.SITES, split="scrub", evaluate=["test", "gen"]
    )
    # Before its first step a mask keeps everything, so the base is scored on the same rows.
    table = scrub(concepts, members=trained.member[last].unique(), steps=(0, -1))
    network = table.step.map({0: "base"}).fillna("subnetwork")
    tables.append(table.assign(network=network, probe=table.probe_loss / table.probe_chance_loss))
    if not last.all():
        earlier = trained.member[~last].unique()
        table = scrub({concept: concepts[concept]}, members=earlier, controls=False)
        tables.append(table.assign(network="subnetwork"))

    table = pd.concat(tables).rename(columns={"test_accuracy": "test", "gen_accuracy": "gen"})
    seeds = table.base_member.map(members.set_index("member").seed)
    table = table.assign(step=table.base_step, seed=seeds)[_KEPT]
    pair = concepts[concept], concepts["dependency:pp_on_object"]
    kept = run.map(lambda snapshot: _kept(snapshot, *pair), steps=-1).set_index("seed").value
    chosen = (table.network == "base") & (table.concept == concept) & (table.erased == "concept")
    return table.assign(other_kept=table.seed.map(kept).where(chosen & (table.step == steps[-1])))


def _kept(snapshot: compjax.Snapshot, erased: np.ndarray, other: np.ndarray) -> float:
    """What a probe for another concept keeps of its gain over a constant, once one is erased."""
    x = snapshot.task.inputs(snapshot.task.rows["scrub"])
    # Alternate rows, since the split lists those with the held-out phrase last.
    data = x, x["source"] != PAD, erased, other
    halves = (take_rows(data, np.arange(first, len(erased), 2)) for first in (0, 1))
    x, real, concept, _ = next(halves)
    model = snapshot.apply_fn, snapshot.params
    erasers = analysis.fit_erasers(*model, x, concept, sweeps.SITES, real=real)
    x, real, _, labels = next(halves)
    shapes = chosen_shapes(*model, x, sweeps.SITES)
    reader = SiteReader(*model, x, shapes, dict.fromkeys(shapes, real), batch_size=256)
    gains = []
    for chosen in (erasers, reader.idle()):
        groups, features, z = reader.read(list(shapes)[-1], chosen, labels)
        probe = analysis.concept_probe(features, z, groups=groups)
        gains.append(probe.chance_loss - probe.loss)
    return gains[0] / gains[1] if gains[1] > 0 else np.nan
