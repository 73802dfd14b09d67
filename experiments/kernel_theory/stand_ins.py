"""Files in the layouts of MNIST and CIFAR-10, for the smoke scale and the tests.

Each image is noise around a brightness that gives away its class.
"""

import gzip
from pathlib import Path

import numpy as np

from compjax.runs.files import write_file


def write_images(folder: Path, per_class: int = 4) -> str:
    """Writes both sets into one folder, for `task.data`. Test images are odd, others even."""
    rng, labels = np.random.default_rng(0), np.tile(np.arange(10, dtype=np.uint8), per_class)

    def images(shape: tuple[int, ...], odd: int) -> np.ndarray:
        noise = 2 * rng.integers(10, size=(len(labels), *shape)) + odd
        return (noise.T + 24 * labels[(None,) * len(shape)]).T.astype(np.uint8)

    for odd, (prefix, batch) in enumerate([("train", "data_batch_1"), ("t10k", "test_batch")]):
        for name, array in [("images", images((28, 28), odd)), ("labels", labels)]:
            header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            path = folder / f"{prefix}-{name}-idx{array.ndim}-ubyte.gz"
            write_file(path, gzip.compress(header + array.tobytes(), mtime=0))
        records = np.column_stack([labels, images((3 * 32 * 32,), odd)])
        write_file(folder / f"{batch}.bin", records.tobytes())
    return str(folder)
