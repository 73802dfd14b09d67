import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, PartitionSpec
from jax.test_util import check_grads

from compjax import InputError, compiler
from compjax.ops import triangular, triangular_attention
from compjax.ops.contraction import _evaluate_on_gpu, contract
from tests.marks import slow
from tests.toys import assert_trees_close

reference = functools.partial(triangular_attention, method="reference")


def inputs(batch, nodes, heads, size, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(batch, nodes, nodes, heads, size)).astype("f") for _ in range(4)]


def with_gradients(attention, arrays, **options):
    @jax.jit
    def run(arrays):
        out, back = jax.vjp(functools.partial(attention, **options), *arrays)
        return out, back(arrays[0])

    return run(arrays)


@pytest.fixture
def tile(monkeypatch):
    """Sets the scores per tile, so that small inputs take the paths of large ones."""
    # A new function, for which JAX has kept no trace.
    fresh = compiler.jit(lambda *arrays: triangular._tiled.__wrapped__(*arrays))
    monkeypatch.setitem(triangular._METHODS, "tiled", fresh)
    return lambda size: monkeypatch.setattr(triangular, "_CPU_TILE", size)


@pytest.mark.parametrize("method", ["tiled", "reference"])
@pytest.mark.parametrize("case", ["attn", "attn_bias", "attn_value_ablation"])
def test_matches_an_independent_implementation(method, case):
    oracle = dict(np.load(Path(__file__).parents[1] / "oracles/edge-oracle.npz"))

    def linear(x, name):
        y = x @ oracle[f"w_{name}"]
        return y + oracle[f"b_{name}"][None, None, None] if case == "attn_bias" else y

    def attend(x):
        q, k, v1, v2 = (linear(x, n).reshape(2, 5, 5, 3, 4) for n in ("q", "k", "v1", "v2"))
        v2 = jnp.ones_like(v2) if "ablation" in case else v2
        out = triangular_attention(q, k, v1, v2, ~oracle["mask"], method=method)
        return linear(out.reshape(x.shape), "o")

    with jax.enable_x64(True):
        out, back = jax.vjp(jax.jit(attend), oracle["x"])
        np.testing.assert_allclose(out, oracle[f"{case}_out"], atol=1e-10)
        np.testing.assert_allclose(back(oracle["cotangent"])[0], oracle[f"{case}_dx"], atol=1e-10)


@pytest.mark.parametrize(
    ("shape", "scores", "mask_shape"),
    [
        ((1, 1, 1, 1), 1, None),
        ((2, 5, 2, 27), 1, (5, 5, 5)),  # Few nodes, or large heads: all at once.
        ((1, 9, 2, 7), 1, (1, 1, 9, 1)),
        ((5, 9, 2, 3), 3000, (5, 1, 9, 1)),  # Two items a tile, and one left over.
        ((2, 9, 3, 3), 1500, (2, 9, 9, 9)),  # Two heads, likewise.
        ((2, 29, 2, 3), 3500, (1, 29, 1, 29)),  # Four rows, likewise; the sums are loops.
        ((1, 10, 1, 2), 1, (10, 1)),  # A row at a time.
    ],
)
def test_every_tiling_equals_the_reference(tile, shape, scores, mask_shape):
    tile(scores)
    options = {}
    if mask_shape:  # Sparse enough to leave some edges with no pivot.
        options = {"mask": np.random.default_rng(1).random(mask_shape) < 0.4, "causal_from": 2}
    arrays = inputs(*shape)
    actual = with_gradients(triangular_attention, arrays, **options)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(actual))
    assert_trees_close(actual, with_gradients(reference, arrays, **options), atol=3e-5)


def test_the_causal_form_is_the_published_mask():
    oracle = np.load(Path(__file__).parents[1] / "oracles/edge-oracle.npz")
    arrays = inputs(2, 5, 2, 3)
    implicit = jax.jit(lambda s: triangular_attention(*arrays, causal_from=s))
    expected = jax.jit(reference)(*arrays, ~oracle["causal_mask"])
    np.testing.assert_allclose(implicit(oracle["causal_src_len"]), expected, atol=1e-5)


def test_padding_changes_nothing_and_relabelling_permutes():
    arrays, order = inputs(1, 10, 2, 3), np.random.default_rng(0).permutation(10)
    padded = triangular_attention(*arrays, (np.arange(10) < 6)[None, None, :, None])
    alone = triangular_attention(*(x[:, :6, :6] for x in arrays))
    np.testing.assert_allclose(padded[:, :6, :6], alone, atol=1e-5)
    expected = np.asarray(jax.jit(reference)(*arrays))
    permuted = triangular_attention(*(x[:, order][:, :, order] for x in arrays))
    np.testing.assert_allclose(permuted, expected[:, order][:, :, order], atol=1e-5)


@pytest.mark.parametrize("nodes", [slow(3), 9])
def test_forward_mode_and_vmap_in_any_order(tile, nodes):
    tile(400)
    q, k, v1, v2 = inputs(1, nodes, 2, 2)

    def transformed(attention):
        def scalar(scales, q):
            return jnp.sin(attention(q, scales[0] * k, v1, scales[1] * v2)).mean()

        several, scales = jnp.stack([q, 2 * q]), jnp.array([0.5, 1.5])
        shared = jax.grad(lambda s: jax.vmap(scalar, (None, 0))(s, several).sum())(scales)
        each = jax.vmap(jax.jacfwd(scalar), (None, 0))(scales, several)
        return shared, each, jax.hessian(scalar)(scales, q)

    actual, expected = (
        jax.jit(lambda f=f: transformed(f))() for f in (triangular_attention, reference)
    )
    assert_trees_close(actual, expected, atol=1e-5)


def test_contract_agrees_with_einsum_and_finite_differences():
    rng = np.random.default_rng(0)
    for subscripts, shapes in [
        ("ab,bc,ac->a", [(2, 3), (3, 26), (2, 26)]),
        ("a,b->ba", [(2,), (3,)]),
    ]:
        operands = [rng.normal(size=shape) for shape in shapes]
        function = jax.jit(functools.partial(contract, subscripts))
        with jax.enable_x64(True):
            np.testing.assert_allclose(function(*operands), np.einsum(subscripts, *operands))
            check_grads(function, operands, order=1)


@pytest.mark.parametrize(
    ("subscripts", "sizes"),
    [
        ("bihc,bjhc->bijh", {"b": 8, "h": 4}),  # Lanes from all heads and half of the items.
        ("bihc,bjhc->bijh", {"b": 7, "h": 3}),  # No item fits beside the heads.
        ("bihc,bjhc->bijh", {"b": 2, "h": 34}),  # More heads than lanes.
        ("bihc,bjhc->bijh", {"b": 1, "h": 1, "i": 1}),
        ("bihc,bjhc->bijh", {"b": 0, "h": 2}),
        ("ic,jc,ibjc->bij", {"b": 2}),  # The last axis is not shared, and is moved.
        ("ic,ic->", {}),
    ],
)
def test_contract_agrees_with_einsum_in_every_layout(subscripts, sizes):
    rng, sizes = np.random.default_rng(0), {"i": 2, "j": 3, "c": 5} | sizes
    shapes = ([sizes[n] for n in names] for names in subscripts.partition("->")[0].split(","))
    operands = [rng.normal(size=shape).astype("f") for shape in shapes]
    actual = jax.jit(functools.partial(contract, subscripts))(*operands)
    axes = tuple(subscripts.replace("->", ",").split(","))
    for found in (actual, _evaluate_on_gpu(*map(jnp.asarray, operands), axes=axes)):
        np.testing.assert_allclose(found, np.einsum(subscripts, *operands), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "axis"), [(AxisType.Auto, 0), (AxisType.Explicit, 0), slow(AxisType.Explicit, 3)]
)
def test_sharded_items_or_heads(kind, axis):
    arrays, mesh = inputs(6, 2, 3, 2), jax.make_mesh((3,), ("x",), axis_types=(kind,))
    with jax.set_mesh(mesh):
        sharded = jax.device_put(arrays, PartitionSpec(*[None] * axis, "x"))
        actual = jax.device_get(with_gradients(triangular_attention, sharded))
    assert_trees_close(actual, with_gradients(reference, arrays), atol=3e-5)


def test_bfloat16_and_large_scores():
    arrays = inputs(1, 9, 2, 8)
    arrays[0] *= 1000
    arrays = [x.astype(jnp.bfloat16) for x in arrays]
    out, grads = with_gradients(triangular_attention, arrays)
    assert {leaf.dtype for leaf in (out, *grads)} == {jnp.dtype(jnp.bfloat16)}
    expected = jax.jit(reference)(*(x.astype(float) for x in arrays))
    np.testing.assert_allclose(out.astype(float), expected, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("nodes", [3, 26])
def test_under_shard_map_and_lowered_for_accelerators(nodes):
    arrays, mesh = inputs(3, nodes, 1, 2), Mesh(np.array(jax.devices()), ("b",))
    spec = PartitionSpec("b")
    sharded = jax.shard_map(triangular_attention, mesh=mesh, in_specs=spec, out_specs=spec)
    assert_trees_close(
        with_gradients(sharded, arrays), with_gradients(reference, arrays), atol=3e-5
    )
    step = jax.jit(lambda arrays: with_gradients(triangular_attention, arrays))
    assert jax.export.export(step, platforms=["cuda", "tpu"])(arrays).platforms == ("cuda", "tpu")
    assert "stablehlo.while" not in step.trace(arrays).lower(lowering_platforms=("cuda",)).as_text()


def test_memory_stays_far_below_the_product():
    x = jax.ShapeDtypeStruct((1, 256, 256, 4, 16), jnp.float32)
    mask = np.ones((1, 1, 256, 1), bool)
    step = jax.jit(lambda xs: with_gradients(triangular_attention, xs, mask=mask, causal_from=9))
    assert step.lower([x] * 4).compile().memory_analysis().temp_size_in_bytes < 0.5e9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": np.ones((2, 3, 3, 1, 5))}, "share one shape"),
        ({"mask": np.ones((2, 3), bool)}, "does not broadcast"),
        ({"mask": np.zeros((2, 3, 3, 3))}, "must be boolean"),
        ({"method": "tiles"}, "did you mean 'tiled'"),
    ],
)
def test_bad_input(change, message):
    arguments = dict(zip(["q", "k", "v1", "v2"], inputs(2, 3, 1, 2), strict=True))
    with pytest.raises(InputError, match=message):
        triangular_attention(**arguments | change)
