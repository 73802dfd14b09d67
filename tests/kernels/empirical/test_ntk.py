import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from compjax import InputError, kernels, load_run, models
from compjax.analysis import with_sites
from compjax.kernels import empirical_ntk
from compjax.kernels.empirical import tiles
from compjax.models.registry import MODELS
from experiments.benchmarks import kernel_scale, measure
from tests.kernels.references import assert_close, full_ntk, summed
from tests.marks import slow
from tests.runs.test_format import FOLDERS
from tests.toys import points, random_variables

METHODS = ["auto", "layerwise", "jacrev", "jacfwd", "vector_products"]

MODEL, X = models.MLP(3, width=6, activation="tanh"), points(23)[0]
PARAMS = random_variables(MODEL, X)["params"]


def apply_fn(params, x):
    return MODEL.apply({"params": params}, x)


@pytest.fixture(scope="module")
def expected():
    return full_ntk(apply_fn, PARAMS, X)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_gives_the_jacobian_contraction(method, expected):
    assert_close(empirical_ntk(apply_fn, PARAMS, X, method=method), summed(expected))
    parts = empirical_ntk(apply_fn, PARAMS, X[:4], X[4:], method, full=True, parts="layer")
    assert list(parts) == ["head", "layer_0", "layer_1"]
    assert_close(sum(parts.values()), expected[:4, 4:])
    alone = full_ntk(lambda head, x: apply_fn(PARAMS | {"head": head}, x), PARAMS["head"], X)
    assert_close(parts["head"], alone[:4, 4:])


def family(name, depth=2):
    """The smallest model of a kind, and three inputs."""
    rng = np.random.default_rng(0)
    tokens, sizes = rng.integers(3, 6, size=(3, 3)), {"width": 4, "depth": depth, "heads": 2}
    tokens[0, -1] = 0
    if name in ("convnet", "resnet", "vit"):
        vit = {"patch": 9, "head_size": 2, "mlp_width": 3} | sizes
        options = {
            "convnet": {"width": 1, "mlp_width": 3},
            "resnet": {"width": 1, "depth": 1},
            "vit": vit,
        }
        return MODELS[name](2, **options[name]), rng.normal(size=(3, 18, 18, 2)).astype("f")
    if name == "unet":
        shapes = {"image": (3, 2, 2, 1), "time": (3,), "concepts": (3, 1, 2)}
        return models.UNet(4, 1), {k: rng.normal(size=s).astype("f") for k, s in shapes.items()}
    if name == "mlp":
        return models.MLP(2, vocab_size=6, width=4, batch_norm=True), tokens
    if name == "one_hot_mlp":
        return models.OneHotMLP(2, vocab_size=6, width=4), tokens
    if name == "transformer":
        return models.Transformer(2, 6, 3, **sizes), tokens
    if name.endswith("_seq2seq"):
        return MODELS[name](vocab_size=6, **sizes), {"source": tokens, "target": tokens[:, :2]}
    if name.endswith("_tagger"):
        return MODELS[name](vocab_size=6, token_outputs=2, pair_outputs=1, **sizes), tokens
    graph = {
        "edges": rng.integers(3, size=(3, 3, 3)),
        "real": tokens > 0,
        "query": np.tile([0, 1], (3, 1)),
    }
    sizes = {"depth": depth, "latent": 0} if name == "composition" else sizes
    return MODELS[name](num_outputs=2, edge_labels=3, **sizes), graph


TIED = ("edge", "universal_tagger")


def in_ci_or_long(name):
    """Every run of CI checks the default method on each family."""
    if name == "mlp":
        return [pytest.param(name, METHODS, id=name)]
    return [
        pytest.param(name, ["auto"], id=name, marks=pytest.mark.slow),
        pytest.param(name, METHODS, id=f"{name}-all", marks=[pytest.mark.slow, pytest.mark.long]),
    ]


@pytest.mark.parametrize(
    ("name", "methods"),
    [case for name in MODELS for case in in_ci_or_long(name)],
)
@pytest.mark.compile_bound
def test_every_model_family_gives_the_jacobian_contraction(name, methods):
    # A second layer doubles the compiling, so CI has one for only two kinds that share weights.
    model, x = family(name, 1 if methods == ["auto"] and name not in TIED else 2)
    state = random_variables(model, x)
    params, state = state.pop("params"), jax.tree.map(lambda a: np.abs(a) + 0.5, state)

    def apply(params, x):
        return model.apply({"params": params, **state}, x)

    expected = summed(full_ntk(apply, params, x))
    for method in methods:
        assert_close(empirical_ntk(apply, params, x, method=method), expected, 1e-4)


@pytest.mark.parametrize("options", [{}, {"full": True}, {"method": "jacrev"}], ids=str)
def test_a_small_budget_means_more_tiles_and_the_same_kernel(options, expected, monkeypatch):
    filled = []
    monkeypatch.setattr(tiles.Display, "advance", lambda self, units: filled.append(units))
    expected = expected if options.get("full") else summed(expected)
    options = options | {"memory_gb": 2e-5 if options else 8e-6}
    assert_close(empirical_ntk(apply_fn, PARAMS, X, **options), expected)
    assert len(filled) >= 6
    assert_close(empirical_ntk(apply_fn, PARAMS, X[:1], X, **options), expected[:1])
    assert_close(empirical_ntk(apply_fn, PARAMS, X, X[6:], **options), expected[:, 6:])


def test_features_may_be_made_in_pieces(monkeypatch):
    monkeypatch.setattr("compjax.kernels.empirical.layout._CPU_SCRATCH", 3000)
    joined, join = [], tiles._joined
    monkeypatch.setattr(tiles, "_joined", lambda parts, n: joined.append(n) or join(parts, n))

    def wasteful(w, x):
        return jnp.sin(jnp.outer(x @ w, jnp.arange(50.0))).sum(axis=1)

    assert_close(empirical_ntk(wasteful, X[0], X), summed(full_ntk(wasteful, X[0], X)))
    assert joined


def test_vector_products(expected):
    v = np.random.default_rng(0).normal(size=(23, 3)).astype("f")
    product = kernels.ntk_vector_product(apply_fn, PARAMS, X[:5], X, v, batch_size=12)
    assert_close(product, np.einsum("abop,bp->ao", expected[:5], v))
    product = kernels.ntk_vector_product(apply_fn, PARAMS, X, None, v[:, 0], batch_size=12)
    assert_close(product, summed(expected) @ v[:, 0])


def test_feature_kernels_and_their_alignment():
    hidden = np.asarray(with_sites(apply_fn)(PARAMS, X)[1]["hidden_0"], float)
    found = kernels.feature_kernel(apply_fn, PARAMS, X, site="hidden_0")
    assert_close(found, hidden @ hidden.T)
    a, b = hidden - hidden.mean(axis=0), X - X.mean(axis=0)
    cka = np.linalg.norm(a.T @ b) ** 2 / np.linalg.norm(a.T @ a) / np.linalg.norm(b.T @ b)
    assert kernels.kernel_alignment(found, X @ X.T) == pytest.approx(cka, rel=1e-5)
    assert jax.jit(kernels.kernel_alignment)(1e-30 * found, X @ X.T + 3) == pytest.approx(
        cka, rel=1e-4
    )
    with pytest.raises(InputError, match="did you mean 'hidden_1'"):
        kernels.feature_kernel(apply_fn, PARAMS, X, site="hidden1")


@pytest.mark.filterwarnings("error:Some donated")
def test_it_composes_with_jit_and_vmap(expected):
    both = jax.tree.map(lambda w: np.stack([w, w / 2]), PARAMS)
    mapped = jax.jit(jax.vmap(lambda params: empirical_ntk(apply_fn, params, X)))(both)
    assert_close(mapped[0], summed(expected))


@pytest.mark.filterwarnings("error:Some donated")
@pytest.mark.parametrize("outermost", [jax.jit, slow(lambda f: f)], ids=["jit", "bare"])
def test_it_composes_with_grad(outermost):
    def plain(x):
        return sum((j**2).sum() for j in jax.tree.leaves(jax.jacrev(apply_fn)(PARAMS, x)))

    found = outermost(jax.grad(lambda x: jnp.trace(empirical_ntk(apply_fn, PARAMS, x))))(X[:3])
    assert_close(found, jax.jit(jax.grad(plain))(X[:3]), 1e-4)


def test_any_tree_of_parameters_and_any_precision():
    def apply(params, x):
        (w, b), order, name = params
        return getattr(jnp, name)(x[:, order] @ w + b).squeeze()

    params = [(X[0].astype(float), 0.5), np.array([3, 1, 0, 2]), "sin"]
    x = X.astype(float)[:, params[1]]
    slopes = np.cos(x @ X[0] + 0.5)
    expected = np.outer(slopes, slopes) * (x @ x.T + 1)
    with jax.enable_x64(True):
        assert_close(np.asarray(empirical_ntk(apply, params, X.astype(float))), expected, 1e-14)
    half = jax.tree.map(lambda a: jnp.asarray(a, jnp.bfloat16), (params[0], X))
    found = empirical_ntk(apply, [half[0], params[1].copy(), "sin"], half[1])
    assert found.dtype == np.float32
    assert_close(found, expected, 0.05)


def test_checkpoints_share_one_program_and_keep_their_own_batch_statistics(monkeypatch):
    run = load_run(FOLDERS[1])  # Its members 2 and 3 have batch norm.
    x, _ = run.member(2).task.splits["train"]
    for member, step in [(3, 0), (2, 3)]:
        own = run.apply_fn(member, step), run.params(member, step)
        assert_close(empirical_ntk(*own, x), summed(full_ntk(*own, x)))
        monkeypatch.setattr("compjax.kernels.empirical.ntk.Tiler", None)


def test_what_a_notebook_changes_between_calls_is_not_served_from_the_cache():
    state = {"scale": 1.0, "mask": np.ones((1, 4), "f"), "shift": jnp.zeros((1, 4))}

    def apply(w, x):
        return state["scale"] * (x * state["mask"] + state["shift"]) @ w

    for change in [
        dict,
        lambda: state.update(scale=3.0),
        lambda: state["mask"].put(0, 0),
        lambda: state.update(shift=jnp.ones((1, 4))),
    ]:
        change()
        features = np.asarray(state["scale"] * (X * state["mask"] + state["shift"]))
        assert_close(empirical_ntk(apply, X[0], X), features @ features.T)


def test_a_repeated_call_starts_before_its_trace_and_drops_what_is_stale(monkeypatch):
    events, state, pairs = [], {"function": jnp.sqrt}, tiles.Tiler._pairs
    monkeypatch.setattr(tiles.Tiler, "_pairs", lambda *a: events.append("start") or pairs(*a))

    def apply(w, x):
        events.append("trace")
        return state["function"](x @ w)

    w = np.ones(4, "f")
    empirical_ntk(apply, w, np.abs(X))
    events.clear()
    empirical_ntk(apply, w, np.abs(X))
    assert events == ["start", "trace"]
    state["function"] = jnp.negative  # The root's kernel of these inputs is NaN.
    assert_close(empirical_ntk(apply, w, X), X @ X.T)


def test_edited_arrays_of_64_bits_are_read_again():
    mask, order, w, bound = np.ones((1, 4)), np.arange(4), np.arange(4.0), np.ones((1, 4))

    def apply(bound, w, x):
        return jnp.sin((x * mask * bound)[:, order] @ w)

    apply = jax.tree_util.Partial(apply, bound)
    for array, value in [(mask, 1), (mask, 3), (order, 2), (w, 0.5), (bound, 2)]:
        array.flat[0] = value
        inputs = (X * mask * bound)[:, order]
        slopes = np.cos(inputs @ w)[:, None] * inputs
        assert_close(empirical_ntk(apply, w, X), slopes @ slopes.T)
    assert jnp.asarray(mask)[0, 0] == 3


def test_a_model_that_cannot_take_a_batch_of_one():
    def apply(params, x):
        return jax.nn.log_softmax(apply_fn(params, x).squeeze(), axis=1)

    assert_close(empirical_ntk(apply, PARAMS, X), summed(full_ntk(apply, PARAMS, X)))


@pytest.mark.parametrize("method", METHODS)
def test_it_lowers_for_cuda_and_tpu_at_the_highest_precision(method):
    model = nn.Sequential([nn.Embed(5, 4), nn.Conv(2, (2,)), nn.tanh, nn.Dense(1)])
    x = np.zeros((6, 3), int)
    kernel = jax.jit(lambda params, x: empirical_ntk(model.apply, params, x, method=method))
    with jax.default_matmul_precision("bfloat16"):
        exported = jax.export.export(kernel, platforms=["cuda", "tpu"])(
            random_variables(model, x), x
        )
    lines = exported.mlir_module().splitlines()
    products = [s for s in lines if "stablehlo.dot_general" in s or "stablehlo.convolution" in s]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_only_a_long_call_reports_progress(capsys, monkeypatch):
    empirical_ntk(apply_fn, PARAMS, X)
    assert not capsys.readouterr().err
    monkeypatch.setattr(tiles, "_SILENT_SECONDS", 0)
    empirical_ntk(apply_fn, PARAMS, X, memory_gb=8e-6, progress=False)
    assert not capsys.readouterr().err
    empirical_ntk(apply_fn, PARAMS, X, memory_gb=8e-6)
    assert "tiles (100%)" in capsys.readouterr().err


def test_examples_that_interact_are_refused():
    model = models.MLP(1, width=6, batch_norm=True)
    state = model.init(jax.random.key(0), X)
    params = state.pop("params")
    silent = params | {"head": jax.tree.map(np.zeros_like, params["head"])}

    def training(params, x, **options):
        return model.apply({"params": params, **state}, x, train=True, **options)

    def mutable(params, x):
        return training(params, x, mutable=True)[0]

    for call in [
        lambda: empirical_ntk(training, params, X),
        lambda: empirical_ntk(mutable, params, X),
        lambda: empirical_ntk(mutable, silent, X[:1]),
        lambda: jax.jit(lambda p, x: empirical_ntk(mutable, p, x))(params, X),
        lambda: jax.jit(lambda p: empirical_ntk(lambda _, x: mutable(p, x), p, X))(params),
        lambda: empirical_ntk(lambda p, x: 9 + mutable(p, x.astype(jnp.bfloat16)), params, X),
        lambda: kernels.ntk_vector_product(mutable, params, X, X, X[:, 0]),
        lambda: empirical_ntk(lambda w, x: jax.nn.softmax(x @ w), X[0], X),
    ]:
        with pytest.raises(InputError, match=r"examples interact.*batch norm.*evaluation mode"):
            call()


def test_batch_statistics_are_not_parameters():
    model = models.MLP(1, width=6, batch_norm=True)
    variables = model.init(jax.random.key(0), X)
    expected = full_ntk(
        lambda p, x: model.apply(variables | {"params": p}, x), variables["params"], X
    )
    assert_close(empirical_ntk(model.apply, variables, X), summed(expected))


def with_nan(array):
    return np.where(np.arange(len(array))[:, None] == 2, np.nan, array)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x1": with_nan(X)}, "x1 holds NaN.* row 2"),
        ({"x2": X[:0]}, "x2 has no rows"),
        ({"x2": X[:, :2]}, "apply_fn failed"),
        (
            {"params": PARAMS | {"head": jax.tree.map(lambda w: w * np.nan, PARAMS["head"])}},
            "head/bias holds NaN",
        ),
        ({"params": {}}, "no floating-point array"),
        ({"apply_fn": MODEL}, "must be a function"),
        ({"apply_fn": lambda p, x: apply_fn(p, x).argmax(1)}, "logits, not classes"),
        ({"apply_fn": lambda p, x: apply_fn(p, x).sum()}, "a row for each"),
        (
            {"apply_fn": lambda p, x: jnp.sqrt(0 * apply_fn(p, x))},
            "gradient overflows or is undefined",
        ),
        ({"method": "jacrew"}, "did you mean 'jacrev'"),
        ({"memory_gb": 1e-9}, "raise memory_gb"),
        ({"x1": np.zeros((10**6, 4), "f")}, "4,000 GB of memory.*matrix-free.*ntk_vector_product"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(InputError, match=message):
        empirical_ntk(**{"apply_fn": apply_fn, "params": PARAMS, "x1": X} | changes)


@pytest.mark.slow
def test_ten_thousand_inputs_fit_in_four_gigabytes():
    _, gigabytes = measure.apart(kernel_scale.ntk)
    assert 0.4 < gigabytes < 4
