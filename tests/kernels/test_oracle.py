"""Every reference value, within the tolerance that comes with it."""

import jax
import numpy as np
import pytest

from compjax import kernels, tasks
from tests.kernels.references import ORACLE

SOLVERS = {"regression": kernels.fit_regression, "svm": kernels.fit_svm}


def predictions(split, saliences, solver="regression", **options):
    (train, y), (test, _) = split.train, split.test
    fit = SOLVERS[solver](kernels.structured_kernel(saliences, train), y, **options)
    return fit.predict(kernels.structured_kernel(saliences, test, train))


def margins(split, *arguments, **options):
    return split.test[1] * predictions(split, *arguments, **options)


def two_slots(s):
    return [s, 1 - 2 * s]


def cases(section):
    return pytest.mark.parametrize("case", ORACLE[section]["cases"])


def assert_near(actual, expected, atol):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol)


@cases("addition")
def test_addition(case):
    split, atol = tasks.addition(anchors=case["W"]), ORACLE["addition"]["suggested_atol"]
    assert split.in_train.sum() == case["n_train"]
    expected = case["slope"] * split.test[1] + case["offset"]
    assert_near(predictions(split, two_slots(case["S1"])), expected, atol)
    for matrix_free in (False, True):
        model = kernels.fit_structured(*split.train, two_slots(case["S1"]), matrix_free=matrix_free)
        assert_near(model.predict(split.test[0]), expected, atol)


@cases("salience_vs_depth")
def test_salience_against_depth(case):
    found = kernels.mlp_saliences(case["C"], case["depth"], case["activation"])
    assert_near(found, case["saliences"], ORACLE["salience_vs_depth"]["suggested_atol"])


@cases("context_dependence")
@pytest.mark.parametrize("solver", SOLVERS)
def test_context_dependence(case, solver):
    for k in (1, 2, 3):
        found = margins(tasks.context_dependence(held_out=k), case["saliences"], solver)
        atol = ORACLE["context_dependence"]["suggested_atol"][solver]
        assert len(found) == 2 * k * k
        assert_near(found, case[f"CD-{k}"][f"{solver}_margin"], atol)
        assert (found > 0).mean() == case[f"CD-{k}"][f"{solver}_accuracy"]


def test_context_dependence_against_depth():
    split = tasks.context_dependence()
    for name, expected in ORACLE["context_dependence"]["cd3_svm_accuracy_depth_1_to_10"].items():
        saliences = [kernels.mlp_saliences(3, depth, name) for depth in range(1, 11)]
        assert [(margins(split, s, "svm") > 0).mean() for s in saliences] == expected


@cases("transitive_equivalence")
@pytest.mark.parametrize("solver", SOLVERS)
def test_transitive_equivalence(case, solver):
    sizes = {name: case[name] for name in ("items_per_class", "anchors_per_class")}
    split = tasks.transitive_equivalence(**sizes)
    assert (split.in_train.sum(), (~split.in_train).sum()) == (case["n_train"], case["n_test"])
    for s in case["S1"]:
        atol = ORACLE["transitive_equivalence"]["suggested_atol"]
        assert_near(predictions(split, two_slots(s), solver), case["every_test_prediction"], atol)


@cases("small_tasks")
def test_small_tasks(case):
    s, exposure = two_slots(case["S1"]), tasks.partial_exposure()
    found = {
        "invariance_margin": margins(tasks.invariance(), s),
        "partial_exposure_margin": margins(exposure, s),
        "partial_exposure_margin_no_intercept": margins(exposure, s, intercept=False),
        "ordering_7_items_min_test_margin": margins(tasks.transitive_ordering(), s).min(),
    }
    for name in case.keys() - {"S1"}:
        assert_near(found[name], case[name], ORACLE["small_tasks"]["suggested_atol"])


@cases("mlp_kernels")
def test_infinite_mlps(case):
    options = {name: case[name] for name in ("activation", "sigma_w", "sigma_b")}
    found = kernels.mlp_kernels(
        ORACLE["mlp_kernels"]["inputs"], depth=case["hidden_layers"], **options
    )
    assert_near(found, [case["nngp"], case["ntk"]], ORACLE["mlp_kernels"]["suggested_atol"])


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("x64", "atol"), [(False, 1e-5), (True, 1e-9)])
def test_a_grid_of_saliences_under_jit_and_vmap(solver, x64, atol):
    grid, split = ORACLE["context_dependence"]["cases"], tasks.context_dependence()
    with jax.enable_x64(x64):
        mapped = jax.jit(jax.vmap(lambda s: margins(split, s, solver)))
        found = np.asarray(mapped(np.array([case["saliences"] for case in grid])))
    assert_near(found[:, 0], [case["CD-3"][f"{solver}_margin"] for case in grid], atol)
    assert not jax.config.jax_enable_x64
