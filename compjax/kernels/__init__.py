"""Empirical and infinite-width kernels, and the kernel theory of compositional generalization."""

from compjax.kernels.additivity import additive_solvability, additivity_test
from compjax.kernels.alignment import kernel_alignment
from compjax.kernels.empirical import empirical_ntk, feature_kernel, ntk_vector_product
from compjax.kernels.infinite import mlp_kernels, mlp_saliences
from compjax.kernels.regression import fit_regression, gradient_flow
from compjax.kernels.salience import measure_saliences, structured_kernel
from compjax.kernels.structured import fit_structured
from compjax.kernels.svm import fit_svm

__all__ = [
    "additive_solvability",
    "additivity_test",
    "empirical_ntk",
    "feature_kernel",
    "fit_regression",
    "fit_structured",
    "fit_svm",
    "gradient_flow",
    "kernel_alignment",
    "measure_saliences",
    "mlp_kernels",
    "mlp_saliences",
    "ntk_vector_product",
    "structured_kernel",
]
