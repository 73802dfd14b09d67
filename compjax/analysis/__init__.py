"""Instruments that show what a model has learned, as functions of weights and activations.

A measure of a matrix computes in float64 on the host for a NumPy array, and for a JAX array
composes with `jit`, `vmap` and `grad`. `run.map` applies any function to a run's checkpoints.
"""

from compjax.analysis.activations import activations, commutativity
from compjax.analysis.concept_probes import concept_probe
from compjax.analysis.condensation import (
    condensation,
    cosine_contrast,
    cosine_matrix,
    neuron_groups,
)
from compjax.analysis.embeddings import order_score, pca
from compjax.analysis.leace import LeaceFitter, fit_leace
from compjax.analysis.masking import mask_position
from compjax.analysis.matrices import weight_matrices
from compjax.analysis.probes import linear_probe
from compjax.analysis.scrubbing import fit_erasers, fit_random_erasers, scrubbed
from compjax.analysis.spectra import (
    effective_rank,
    frobenius_norm,
    singular_values,
    spectral_norm,
    stable_rank,
)
from compjax.models.sites import site_shapes, with_sites

__all__ = [
    "LeaceFitter",
    "activations",
    "commutativity",
    "concept_probe",
    "condensation",
    "cosine_contrast",
    "cosine_matrix",
    "effective_rank",
    "fit_erasers",
    "fit_leace",
    "fit_random_erasers",
    "frobenius_norm",
    "linear_probe",
    "mask_position",
    "neuron_groups",
    "order_score",
    "pca",
    "scrubbed",
    "singular_values",
    "site_shapes",
    "spectral_norm",
    "stable_rank",
    "weight_matrices",
    "with_sites",
]
