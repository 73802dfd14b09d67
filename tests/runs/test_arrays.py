import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore

from compjax.runs.arrays import DamagedError, read_stack, save_stack

RNG = np.random.default_rng(0)
ARRAYS = {
    "params/a.b/kernel": RNG.normal(size=(5, 40, 30)).astype("f"),
    "params/a_b/kernel": RNG.normal(size=(5, 2)).astype(jnp.bfloat16),
    "count": np.arange(5, dtype=np.int32),
    "empty": np.zeros((5, 0, 2), "f"),
}


@pytest.mark.parametrize(
    "name", ["plain", "with space", "100%25 #1?[x]", "a[1]*|b", "it's {a}+b&c:d;e=f", "größe"]
)
def test_rows_come_back_exactly(tmp_path, name):
    save_stack(tmp_path / name / "stack", ARRAYS, range(5))
    read = read_stack(tmp_path / name / "stack", [3, 1])
    assert list(read) == list(ARRAYS)
    for key, array in ARRAYS.items():
        np.testing.assert_array_equal(read[key], array[[3, 1]], strict=True)


def test_orbax_itself_reads_a_stack(tmp_path):
    save_stack(tmp_path / "stack", ARRAYS, range(5))
    restored = ocp.PyTreeCheckpointer().restore(tmp_path / "stack")
    np.testing.assert_array_equal(restored["0_params_a_b_kernel"], ARRAYS["params/a.b/kernel"])


def test_one_row_is_read_without_the_others(tmp_path):
    def bytes_read():
        (metric,) = tensorstore.experimental_collect_matching_metrics(
            "/tensorstore/kvstore/file/bytes_read", include_zero_metrics=True
        )
        return metric["values"][0]["value"]

    big = RNG.normal(size=(64, 50_000)).astype("f")
    save_stack(tmp_path / "stack", {"w": big}, range(len(big)))
    before = bytes_read()
    read_stack(tmp_path / "stack", [17])
    assert big[0].nbytes <= bytes_read() - before < 2 * big[0].nbytes


@pytest.mark.parametrize("harm", ["flip", "truncate", "delete", "index"])
def test_damage_is_noticed(tmp_path, harm):
    save_stack(tmp_path / "stack", ARRAYS, range(5))
    files = [path for path in (tmp_path / "stack").rglob("*") if path.is_file()]
    victim = max(files, key=lambda path: path.stat().st_size)
    content = bytearray(victim.read_bytes())
    if harm == "flip":
        content[content.index(ARRAYS["params/a.b/kernel"][2, 7].tobytes())] ^= 1
        victim.write_bytes(content)
    elif harm == "truncate":
        victim.write_bytes(content[: len(content) // 2])
    elif harm == "delete":
        victim.unlink()
    else:
        (tmp_path / "stack" / "index.json").write_text("{")
    with pytest.raises(DamagedError):
        read_stack(tmp_path / "stack", range(5))
