"""MNIST (LeCun, Cortes and Burges) and CIFAR-10 (Krizhevsky, 2009), as bytes."""

import dataclasses
import gzip
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from compjax.errors import require
from compjax.tables.lines import reading
from compjax.tasks.public.files import PublicFile

CLASSES = 10

_MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist"
_MNIST_SHA256 = {
    "train-images-idx3": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
_CIFAR_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
_CIFAR_HASH = "md5:c32a1d4ab5d03f1284b67883e8d87530"
_CIFAR_RECORD = 1 + 3 * 32 * 32


class Images(NamedTuple):
    """`(N, H, W, channels)` bytes and `(N,)` classes."""

    images: np.ndarray
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class ImageSet:
    """A published set of images.

    Attributes:
        name: In words.
        read: From the user's own folder, or None, to the training and the test images.
        mean: Of each channel, on a scale of 0 to 1.
        std: Likewise.
        pool: The training images of each class in arXiv 2405.16391.
    """

    name: str
    read: Callable[[str | None], tuple[Images, Images]]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    pool: int


def _read_mnist(folder: str | None) -> tuple[Images, Images]:
    def part(prefix: str) -> Images:
        images = _idx(f"{prefix}-images-idx3", folder, axes=3)
        labels = _idx(f"{prefix}-labels-idx1", folder, axes=1)
        require(
            len(images) == len(labels),
            f"MNIST's {prefix} files hold {len(images)} images but {len(labels)} labels; "
            "get a new copy",
        )
        return Images(images[..., None], labels)

    return part("train"), part("t10k")


def _idx(stem: str, folder: str | None, axes: int) -> np.ndarray:
    name = f"{stem}-ubyte.gz"
    path = PublicFile(f"mnist/{name}", f"{_MNIST_URL}/{name}", _MNIST_SHA256[stem]).locate(folder)
    with reading(path):
        data = gzip.decompress(path.read_bytes())
    start = 4 * (1 + axes)
    magic, *shape = (int.from_bytes(data[i : i + 4]) for i in range(0, start, 4))
    require(
        magic == 0x800 + axes and len(data) == start + math.prod(shape),
        f"{path} is truncated, or not an idx file of bytes with {axes} axes; get a new copy",
    )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def _read_cifar10(folder: str | None) -> tuple[Images, Images]:
    def file(stem: str) -> PublicFile:
        member = f"cifar-10-batches-bin/{stem}.bin"
        return PublicFile(f"cifar10/{member}", _CIFAR_URL, None, (member, _CIFAR_HASH))

    # A local copy may stop after any batch.
    first, *others = (file(f"data_batch_{i}") for i in range(1, 6))
    train = [first, *(batch for batch in others if not batch.is_absent(folder))]
    test = file("test_batch")
    return _records([batch.locate(folder) for batch in train]), _records([test.locate(folder)])


def _records(paths: list[Path]) -> Images:
    parts = []
    for path in paths:
        with reading(path):
            data = np.fromfile(path, np.uint8)
        require(
            data.size and not data.size % _CIFAR_RECORD and data[::_CIFAR_RECORD].max() < CLASSES,
            f"{path} is truncated, or not in CIFAR-10's binary layout; get a new copy",
        )
        parts.append(data.reshape(-1, _CIFAR_RECORD))
    records = np.concatenate(parts)
    return Images(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0])


IMAGE_SETS = {
    "mnist": ImageSet("MNIST", _read_mnist, (0.1307,), (0.3081,), 200),
    "cifar10": ImageSet(
        "CIFAR-10", _read_cifar10, (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010), 4000
    ),
}
