"""Timing on a machine whose speed drifts, and the arithmetic that speeds are set against."""

import math
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.extend import core

from compjax.training.devices import core_count, describe
from compjax.training.jaxprs import equations

# Does some work, and returns how many units of it.
Contender = Callable[[], float]

# The peak is read inside the process: `getrusage` would count that of this one.
_COMMAND = """
import sys
from pathlib import Path
from compjax.cli.main import main
assert main(sys.argv[1:]) == 0
print(int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9)
"""


def race(contenders: Mapping[str, Contender], rounds: int) -> dict[str, list[float]]:
    """Units per second in each round. Contenders take turns, so that drift hits all alike."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, work in contenders.items():
            time.sleep(0.05)  # Lets the last contender's threads stop spinning.
            began = time.perf_counter()
            rates[name].append(work() / (time.perf_counter() - began))
    return {name: values[1:] for name, values in rates.items()}  # The first round warms up.


def spread(values: Sequence[float], digits: int = 0, unit: str = "") -> str:
    """The median, and the range in brackets."""
    middle, low, high = (f"{f(values):,.{digits}f}" for f in (statistics.median, min, max))
    return f"{middle}{unit} ({low} to {high})"


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Round by round."""
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def matmul_flops(jaxpr: core.Jaxpr) -> int:
    """The operations in a program's matrix products, counting a loop's body once."""
    total = 0
    for eqn in equations(jaxpr):
        if eqn.primitive.name == "dot_general":
            (contracted, _), _ = eqn.params["dimension_numbers"]
            left, result = (getattr(v.aval, "shape", ()) for v in (eqn.invars[0], eqn.outvars[0]))
            total += 2 * math.prod(result) * math.prod(left[axis] for axis in contracted)
    return total


def matmul_peak(precision: str) -> Contender:
    """Square float32 products that keep every device busy; its units are operations."""
    size, repeats = (512, 200) if jax.default_backend() == "cpu" else (8192, 20)

    @jax.jit
    def products(a: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, repeats, lambda _, b: jnp.dot(b, a, precision=precision), a)

    matrices = [jax.device_put(jnp.full((size, size), 1 / size), d) for d in jax.local_devices()]

    def work() -> float:
        jax.block_until_ready([products(matrix) for matrix in matrices])
        return 2 * size**3 * repeats * len(matrices)

    return work


def peak_gigabytes() -> float:
    """Of this process. Unlike `getrusage`, it does not inherit the parent's peak."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def hardware() -> str:
    """The processor and the devices, in words."""
    name, info = platform.processor(), Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            name = line.partition(":")[2].strip()
    return f"{name}, {core_count()} cores; JAX {jax.__version__} on {describe()}"


def timed_command(*arguments: str) -> tuple[float, float]:
    """The seconds and peak gigabytes of `compjax ARGUMENTS`, from its start to its exit."""
    began = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", _COMMAND, *arguments])
    return time.perf_counter() - began, float(printed.split()[-1])
