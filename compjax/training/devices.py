"""What there is to run on: devices, memory and cache."""

import dataclasses
import math
import os
import re
from pathlib import Path

import jax
import psutil

from compjax import hosts
from compjax.errors import InputError, require
from compjax.training.settings import ExecutionSettings

_USABLE = 0.8  # Of free memory; the rest is for the compiler, the runtime and fragmentation.
_CGROUP = Path("/sys/fs/cgroup")


@dataclasses.dataclass(frozen=True)
class Hardware:
    """The limits that a plan must respect.

    Attributes:
        platform: `cpu`, `gpu` or `tpu`.
        devices: How many may be used, of each process.
        memory: Bytes that may be used: of each accelerator, or of the whole host on a CPU.
        cache: Bytes of cache that a CPU core has to itself.
        hosts: How many processes there are.
    """

    platform: str
    devices: int
    memory: int
    cache: int
    hosts: int = 1


def use_all_cores() -> int:
    """Gives JAX one CPU device per core, so that a sweep on a CPU uses them all.

    XLA does not spread small operations over cores by itself. Call this first in a notebook or
    script, before any JAX operation; the `compjax` command does. It leaves a count that you have
    set yourself alone, and does not affect accelerators.

    Returns:
        The number of CPU devices.

    Raises:
        InputError: If JAX has already started with another number.
    """
    if forced := re.search(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", "")):
        return int(forced[1])
    if jax.config.values["jax_num_cpu_devices"] < 1:
        try:
            jax.config.update("jax_num_cpu_devices", core_count())
        except RuntimeError:
            raise InputError(
                "JAX has already started; call use_all_cores() before any JAX operation "
                "(in a notebook, restart the kernel and call it in the first cell)"
            ) from None
    return jax.config.values["jax_num_cpu_devices"]


def core_count() -> int:
    """The cores that this process may use, given its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    match _words(_CGROUP / "cpu.max"):
        case [quota, period] if quota.isdigit():
            return min(cores or 1, math.ceil(int(quota) / int(period)))
    return cores or 1


def detect(execution: ExecutionSettings) -> Hardware:
    """This machine, or the least of several, within the limits that the user has set.

    Raises:
        InputError: If more devices are asked for than exist.
    """
    devices = jax.local_devices()
    require(
        (execution.devices or 1) <= len(devices),
        f"execution.devices is {execution.devices}, but JAX sees {len(devices)}; lower it",
    )
    memory = free_memory() if execution.memory_gb is None else execution.memory_gb * 1e9
    limits = hosts.gather([execution.devices or len(devices), int(memory), _cache()])
    count, memory, cache = map(min, zip(*limits, strict=True))
    return Hardware(devices[0].platform, count, memory, cache, len(limits))


def describe() -> str:
    """The devices in words, such as `8 × NVIDIA H100`."""
    several = f" in {jax.process_count()} processes" * (jax.process_count() > 1)
    return f"{jax.device_count()} × {jax.local_devices()[0].device_kind}{several}"


def free_memory() -> int:
    """The bytes that may still be used on the first device."""
    if stats := jax.local_devices()[0].memory_stats():
        return int(_USABLE * (stats["bytes_limit"] - stats["bytes_in_use"]))
    return free_host_memory()


def free_host_memory() -> int:
    """The bytes that may still be used on the host, within its container's limit."""
    free = psutil.virtual_memory().available
    match _words(_CGROUP / "memory.max"):
        case [limit] if limit.isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return int(_USABLE * free)


def _cache() -> int:
    match _words(Path("/sys/devices/system/cpu/cpu0/cache/index2/size")):
        case [size] if size.removesuffix("K").isdigit():
            return int(size.removesuffix("K")) << 10
    return 1 << 20


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
