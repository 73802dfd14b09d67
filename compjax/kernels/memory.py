"""Refusing a kernel that cannot be stored, before any work."""

import math
from collections.abc import Callable

from compjax.errors import gigabytes, require
from compjax.training.devices import free_host_memory


def require_room(
    shape: tuple[int, ...], entry_bytes: int, way: str, free: Callable[[], int] = free_host_memory
) -> None:
    """Raises `InputError`, naming the matrix-free `way`, unless the kernel and its copies fit."""
    remedy = f"use fewer rows, or the matrix-free way, which never stores it: {way}"
    require_memory(math.prod(shape) * entry_bytes, f"a kernel of shape {shape} needs", remedy, free)


def require_memory(
    size: int, needs: str, remedy: str, free: Callable[[], int] = free_host_memory
) -> None:
    """Raises `InputError` unless so many bytes are free."""
    require(
        size < 10**8 or size <= free(),
        f"{needs} {gigabytes(size)} of memory, more than is free; {remedy}",
    )
