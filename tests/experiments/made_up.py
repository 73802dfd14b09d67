"""For each part of a study, made-up tables in which its claims hold, and in which they fail."""

import itertools
from typing import get_args

import numpy as np
import pandas as pd

from compjax.tasks.cases import LEXICAL
from compjax.tasks.supports import Support
from experiments.edge_transformer.figures import NAMES
from experiments.subnetworks.claims import KINDS

SEEDS = range(8)


def table(row, **axes):
    """A row for each combination and seed, from `row(**values)`. Its floats gain a little noise."""
    rng, axes, rows = np.random.default_rng(0), {"seed": SEEDS} | axes, []
    for values in itertools.product(*axes.values()):
        keys = dict(zip(axes, values, strict=True))
        found = row(**{name.split(".")[-1]: value for name, value in keys.items()})
        noisy = {
            k: v + rng.normal(0, 1e-3) if isinstance(v, float) else v for k, v in found.items()
        }
        rows.append(keys | noisy)
    return pd.DataFrame(rows)


def gain(holds, favoured):
    """A score that is higher where it is favoured; or, if the claim fails, the same everywhere."""
    return 0.8 if holds and favoured else 0.4


def phases(holds):
    def row(gamma, weight_decay, **_):
        phase = 3 if weight_decay == 1 else {0.3: 1, 0.4: 2, 0.5: 2, 0.8: 3}[gamma]
        return {
            "phase": phase,
            "id_accuracy": 0.5 if phase == 1 else 0.99,
            "ood_accuracy": gain(holds, phase == 3),
            "ood_commutativity": gain(holds, gamma == 0.5),
            "stable_rank": 10 * gain(holds, phase < 3),
            "rows": 4000,
        }

    return table(row, gamma=(0.3, 0.4, 0.5, 0.8), weight_decay=(0.01, 1.0))


def solutions(holds):
    def row(gamma, **_):
        scores = {"ood_accuracy": gain(holds, gamma > 0.5), "rows": 4000}
        return scores | {"ood_symmetric_accuracy": gain(holds, gamma == 0.5)}

    return table(row, gamma=(0.5, 0.8), run=["map_fresh"], **{"task.variant": ["non_inferential"]})


def complexity(holds):
    def row(gamma, k, **_):
        return {"time": 1000 * gain(holds, k and gamma == 0.8), "rows": 4000}

    return table(row, gamma=(0.3, 0.8), k=(0, 5))


SIGNS = ("anchor_masked", "anchor_masked_unmasked", "condensation", "rank_lost", "embedding_order")


def mechanisms(holds):
    def row(run, **_):
        phase = int(run[-1])
        merged = {"key_masked": gain(holds, phase > 1), "key_masked_before": 0.4}
        return dict.fromkeys(SIGNS, gain(holds, phase == 3)) | merged | {"phase": phase, "rows": 9}

    return table(row, run=("phase_1", "phase_2", "phase_3"))


def equal_gamma(holds):
    """Where the claims fail, the signs follow γ, and so does the share of phase 3."""

    def row(gamma, member, **_):
        phase = 3 if member < 10 * gamma else 2
        sign = gamma + (0.1 if holds else -0.002) * (phase == 3)
        return dict.fromkeys(SIGNS, sign) | {"phase": phase}

    return table(row, run=("phases", "few_rows"), gamma=(0.2, 0.8), member=range(10))


def transfer(run, score, fit):
    def made(holds):
        def row(gamma, **_):
            return {score: gain(holds, gamma == 0.8), fit: 0.99}

        found = table(row, run=[run], gamma=(0.3, 0.5, 0.8))
        return found.assign(weight_decay=0.1 * (found.gamma == 0.8))

    return made


def penalties(holds):
    def row(arm, penalty, **_):
        low_rank = bool(penalty) == (arm == "squeeze_blocks")
        scores = {"id_accuracy": 0.99, "ood_accuracy": gain(holds, low_rank)}
        return scores | {"rank_ratio": 0.1 if low_rank else 0.9}

    return table(row, arm=("spread_query", "spread_blocks", "squeeze_blocks"), penalty=(0, 1))


def forecast(holds):
    def row(member, **_):
        final = member % 2 == 1
        rivals = dict.fromkeys(["gamma", "cell"], 0.5 if holds else float(final))
        alarm = {"rang": final, "warned": final and holds}
        return rivals | alarm | {"final": final, "fall": float(final)}

    return table(row, share=[0.25], member=range(10))


def experts(holds):
    def row(arm, **_):
        score = gain(holds, arm == "mixed")
        found = {"memory": score, "id": 0.9, "ood": 0.5}
        for i in range(4):
            found |= {f"memory_gate_{i}": score / 2 if i < 2 else 0.1, f"id_gate_{i}": 0.2}
            found |= {f"memory_without_{i}": 0.4 if i < 2 else score, f"id_without_{i}": 0.9}
        return found

    return table(row, arm=("small", "between", "mixed"))


def recall(holds):
    def row(seed, gamma, method, **_):
        found = {"member": seed, "space": "final", "w": 0.5, "validation": 0.5}
        harmed = method == "mixed" and not holds
        return found | {
            "memory": gain(holds, gamma < 0.5 or method == "mixed"),
            "ood": 0.5 - 0.2 * harmed,
        }

    methods = ("model", "mixed", "neighbours")
    return table(row, gamma=(0.3, 0.8), weight_decay=(0.01, 0.6, 1.0), method=methods)


def pretrained(holds):
    def row(seed, **_):
        ranks = {"stable_rank": 1 - gain(holds, True), "stable_rank_shuffled": 0.6}
        condensed = {"condensation": gain(holds, True), "condensation_shuffled": 0.4}
        return ranks | condensed | {"stable_rank_random": 1.0, "layer": seed}

    return table(row, model=("distilgpt2", "gpt2"))


def contest(score, **axes):
    """Of models, of which those with `edge` at an end of their names should win."""

    def made(holds):
        def row(**values):
            names = [v for v in values.values() if isinstance(v, str)]
            is_edge = any(name.startswith("edge") or name.endswith("edge") for name in names)
            return {score: gain(holds, is_edge), "train_accuracy": 0.99}

        return table(row, **axes)

    return made


def ablations(holds):
    found = contest("accuracy_k10", run=list(NAMES))(holds)
    return found.assign(**dict.fromkeys(["model.name", "model.attention"], None))


def search(holds):
    def row(gamma, weight_decay, **_):
        return {"validation_accuracy_k9": gain(holds, gamma == 0.8) + holds * weight_decay}

    return table(row, gamma=(np.nan, 0.8), weight_decay=(0.0, 0.1))


def scoring(*columns, **axes):
    return lambda holds: table(lambda **_: dict.fromkeys(columns, 0.998 if holds else 0.5), **axes)


def leak(holds):
    rows = [
        (name, anchors, s, 2 * s if holds else 1 - s, 0.0 if holds else 0.1 * i)
        for i, (name, anchors) in enumerate([("a", 2), ("b", 2), ("dispersed", 0)])
        for s in (0.25, 0.5)
    ]
    return pd.DataFrame(rows, columns=["training", "anchors", "salience", "slope", "error"])


def shortcut(holds):
    points = [
        (k, s1, 1 if s1 < 0.4 - 0.1 * k * holds else -1)
        for k in (1, 2, 3)
        for s1 in (0.05, 0.15, 0.25)
    ]
    examples = pd.DataFrame({"example": ["solved", "failed"], "context": [0.4, gain(holds, True)]})
    return pd.concat([pd.DataFrame(points, columns=["k", "s1", "margin"]), examples])


def depth(holds):
    found = pd.DataFrame(
        {"activation": "relu", "depth": [1, 2, 3], "margin": [-1, -1, 2 * holds - 1]}
    )
    return found.assign(s1=[3, 2, 4 - 3 * holds], s2=[1, 2, 3 - 2 * holds], s3=[1, 2, 3])


def random_features(holds):
    def row(size, **_):
        return {"averaged": 0.99 if holds else 0.5, "single": gain(holds, size > 20), "noise": 0.2}

    return table(row, size=(20, 1000))


def regimes(holds):
    def row(regime, **_):
        columns = ("test_margin", "drift", "flow_error", "likeness")
        return dict.fromkeys(columns, float(holds and regime == "rich")) | {"train_loss": 0}

    return table(row, regime=("rich", "lazy"), step=[9])


def images(holds):
    def row(task, variant, distance, **_):
        apart = 0.1 * bool(distance) * (-1 if (task, variant) == ("context", 3) else 1)
        return {
            "id_accuracy": 0.99,
            "id_slope": 0.9 if holds else 0.6,
            "ood_slope": 0.6 + holds * (0.1 * (variant - 1) + apart),
            "ood_accuracy": 0.7 + holds * (apart - 0.1 * variant),
            "additivity": 0.99 if holds else 0.5,
            "context": gain(holds, variant == 3),
            "salience": gain(holds, distance),
        }

    tasks = ("addition", "context", "equivalence")
    return table(row, task=tasks, variant=range(4), distance=(0, 20), scale=["cpu"])


def subnetworks(holds, random=0.85, untrained=0.0, probe=1.0):
    concepts = [kind + limit for kind in KINDS for limit in ("", ":pp", ":pp_on_subject")]

    def row(step, network, concept, erased, **_):
        gen = {"base": 0.1, "subnetwork": 0.9 if holds else 0.15, "untrained": untrained}[network]
        early, test = 0.6 if step < 4 else 1, 0.99
        if erased != "nothing":
            test = gen = 0.4 if erased == "concept" and holds else random
        if erased == "concept" and not holds:
            gen, early = gen if network == "base" else 0.0, 1
        scores = {"test": test, "gen": gen * (early if holds else 1), "probe": probe}
        return scores | {"other_kept": 0.95 if holds else 0.3}

    return table(
        row,
        held_out=["pp_on_subject"],
        target=("japanese", "logical_form"),
        step=(1, 4),
        network=("base", "subnetwork", "untrained"),
        concept=["none", *concepts],
        erased=("nothing", "concept", "random"),
    )


def late_subnetworks(holds):
    """To refute that a shortcut comes early, there has to be one."""
    found = subnetworks(True)
    return found.assign(gen=found.gen.where(holds | (found.step > 1), 0.0))


def recipes(holds):
    def row(run, **_):
        return {"test": 0.99, "gen": gain(holds, run == "controlled")}

    found = table(row, run=("usual", "controlled"), network=("base", "subnetwork"))
    return found.assign(concept="none", erased="nothing")


def scaling(holds):
    """Where the claims fail, the trained probe only repeats the untrained one."""
    rng = np.random.default_rng(0)
    cells = table(lambda **_: {"sweep": "coverage"}, coverage=(0.1, 0.4, 0.8), width=(16, 48, 128))
    cells["ood_r2"] = 0.5 + holds * 0.49 * cells.coverage * cells.width / 102.4
    kinds = table(lambda seed, **_: {"sweep": "supports", "draw": seed}, support=get_args(Support))
    kinds["ood_r2"] = 0.5 + holds * kinds.support.map({"random": 0.1, "balanced": 0.2}).fillna(0)
    found = pd.concat([cells, kinds], ignore_index=True)
    found["ood_r2"] += rng.normal(0, 1e-3, len(found))
    return found.assign(
        decodability=found.ood_r2 * (2 * holds - 1), untrained=rng.random(len(found))
    )


def graphs(holds):
    def row(split, **_):
        errors = {"wrong_first": 0.4, "local": 0.4, "auroc_other": 0.4}
        favoured = ("wrong_last", "propagated", "lucky", "auroc_exposure")
        accuracy = 0.99 if split == "id" or not holds else 0.1
        return errors | dict.fromkeys(favoured, gain(holds, True)) | {"accuracy": accuracy}

    kinds = ("multiplication", "subsequence")
    return table(row, kind=kinds, scratchpad=(False, True), split=("id", "ood"))


def modularity(holds):
    def row(arm, mask, **_):
        selective = holds and mask == "complement"
        other = 0.5 + selective * (0.4 if arm == "pretrained" else 0.2)
        return {"target_accuracy": 0.99 if mask == "unmasked" else 0.5, "other_accuracy": other}

    masks = ("unmasked", "complement", "random complement")
    return table(row, arm=("from scratch", "pretrained"), mask=masks)


def binding(holds):
    def row(code, **_):
        return {"ood_accuracy": gain(holds, code == "slots")}

    return table(row, test=("pairs", "count"), code=("slots", "mixed_slots", "products"))


def dose(holds):
    def row(exposures, **_):
        columns = (f"{split}_accuracy" for split in ("ood", "new_keys", "mirror"))
        return dict.fromkeys(columns, 0.99 if holds and exposures else 0.4)

    return table(row, gamma=(0.5, 0.8), exposures=(0, 3, 30))


def priming(holds):
    """Its units are keywords, which it takes from the seeds."""

    def row(seed, run, update, kind, **_):
        probability = -0.1 * seed - (6 if kind == "odd" else 1)
        plain = update in ("full", "random", "shrunk") and run != "stones"
        score = 0.5 + 0.01 * probability
        if holds:
            score = 0.0 if "filler" in run else 0.2 - 0.3 * (probability + 1.5) - (not plain)
        return {
            "keyword": f"word {seed}",
            "log10_probability": probability,
            "priming": score,
            "other_keywords": 0.0 if holds else score,
            "memorization": 4.0,
        }

    runs = ("learned", "filler", "few", "few_filler", "spaced", "topk", "stones", "larger")
    updates = ("full", "ignore_topk", "random", "shrunk")
    found = table(row, run=runs, update=updates, kind=("expected", "odd"))
    return found.assign(step=20, exposures=20)


def overprimed(holds):
    """To refute that likely keywords prime little, they have to prime."""
    found = priming(True)
    return found.assign(priming=found.priming + (not holds) * (found.run == "learned"))


def retrieval(holds):
    def row(seed, table, share, scoring, **_):
        cost = 0.1 * (holds and share and scoring == "cosine")
        return {"query": seed, "ndcg": 0.4 - cost, "rejected": gain(holds, share), "kind": "roles"}

    tables = ("queries", "seeds", "edits")
    return table(row, table=tables, share=(0, 1), scoring=("cosine", "maxsim"))


TAGGERS = {"model.name": ("edge_tagger", "universal_tagger", "transformer_tagger")}
MCD = {"task.split": ("mcd1", "mcd2")}
HOPS = ("accuracy_k9", "accuracy_k10", "ood_accuracy_k10", "ood_accuracy_k20")
# By study and part: functions from whether the claims should hold to a table.
TABLES = {
    "complexity_control": {
        "phases": [phases],
        "solutions": [solutions],
        "solution_map": [solutions],
        "complexity": [complexity],
        "mechanisms": [mechanisms],
        "equal_gamma": [equal_gamma],
        "scan": [transfer("scan", "test_accuracy", "validation_accuracy")],
        "cogs": [transfer("cogs", "gen_accuracy", "dev_accuracy")],
        "addition": [transfer("addition", "ood_accuracy", "id_accuracy")],
        "diffusion": [transfer("diffusion", "ood_accuracy", "id_accuracy")],
        "penalties": [penalties],
        "forecast": [forecast],
        "experts": [experts],
        "retrieval": [recall],
        "pretrained": [pretrained],
    },
    "edge_transformer": {
        "clutrr": [ablations],
        "cogs": [contest("gen_accuracy", **TAGGERS)],
        "scan_search": [],
        "scan": [contest("test_accuracy", run=("scan_edge", "scan_transformer"), **MCD)],
        "cogs_forms": [contest("gen_accuracy", run=("cogs_forms_edge", "cogs_forms_transformer"))],
        "cfq": [contest("test_accuracy", run=("cfq", "cfq_dependencies"), **MCD, **TAGGERS)],
        "search": [search],
        "composition": [scoring(*HOPS, run=("db9b8f04", "ab2918c7", "relations"))],
        "lexicon": [scoring("gen_accuracy", *(f"gen_accuracy_{case}" for case in LEXICAL))],
    },
    "kernel_theory": {
        "leak": [leak],
        "shortcut": [shortcut],
        "depth": [depth],
        "random_features": [random_features],
        "regimes": [regimes],
    }
    | {name: [images] for name in ("convnet", "resnet", "vit")},
    "subnetworks": {
        "pp_on_recipient": [subnetworks, late_subnetworks],
        "pp_on_subject": [subnetworks, late_subnetworks],
        "complexity": [recipes],
    },
    "exposure": {
        "scaling": [scaling],
        "graphs": [graphs],
        "modularity": [modularity],
        "binding": [binding],
        "dose": [dose],
    },
    "priming": {
        name: [priming, overprimed] for name in ("threshold", "exposures", "mitigations", "size")
    },
    "retrieval": {"top": [retrieval], "whole": [retrieval]},
}
