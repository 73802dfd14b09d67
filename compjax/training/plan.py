"""How many members to vmap, on how many devices, and how many to hold at once.

A *chunk* is the members that one device vmaps. A *slab* is one chunk per device: the argument of
the compiled program. A *block* is the slabs that are in memory together and take turns.
"""

import dataclasses
import math
from collections.abc import Mapping

from compjax.errors import InputError, gigabytes
from compjax.training.devices import Hardware
from compjax.training.settings import ExecutionSettings

# More state than this on a device saves no time, and makes each checkpoint a longer pause.
_BLOCK_BYTES = 1 << 26


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Bytes that one member needs.

    Attributes:
        state: Its parameters and optimiser state.
        training: The temporaries of a training step.
        evaluation: The temporaries of an evaluation batch.
        shared: The data and given weights, held once per device for all members.
        convolves: Whether the step has convolutions.
        longest: For `train` and `eval`, words for the longest row, if lengths differ.
    """

    state: int
    training: int
    evaluation: int
    shared: int
    convolves: bool = False
    longest: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def working(self) -> int:
        """The temporaries of whichever needs more."""
        return max(self.training, self.evaluation)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The shape in which a group trains: `block` members at most, in slabs.

    If `stepwise`, the host loops over the steps, and a program takes only one.
    """

    devices: int
    chunk: int
    block: int
    stepwise: bool = False

    @property
    def slab(self) -> int:
        """Members per call of the compiled program."""
        return self.devices * self.chunk


def choose_plan(
    members: int, footprint: Footprint, hardware: Hardware, execution: ExecutionSettings
) -> Plan:
    """The widest chunk that fits a core's cache, or an accelerator's memory, evened out.

    Raises:
        InputError: If one member, or the chunk that was asked for, does not fit in memory.
    """
    on_cpu = hardware.platform == "cpu"
    # Saving makes up to three copies of the state on the host, which on a CPU is the same memory.
    held = footprint.state * (4 if on_cpu else 1)
    each = held + footprint.working
    members = min(members, execution.block or members)
    devices = min(hardware.devices, members)
    least = min(execution.chunk or 1, math.ceil(members / devices))

    needed = footprint.shared + least * each
    if needed > hardware.memory:
        raise _too_large(least, needed, footprint, hardware)
    if on_cpu:  # Its devices share the memory, so large members use fewer of them.
        devices = min(devices, hardware.memory // needed)
    room = hardware.memory // (devices if on_cpu else 1) - footprint.shared

    share = math.ceil(members / devices)
    if execution.chunk:
        chunk = least
    else:
        widest = min(room // each, _cached_chunk(footprint, hardware) if on_cpu else share)
        chunk = math.ceil(share / math.ceil(share / widest))

    slabs = (room - chunk * footprint.working) // (chunk * held)
    if not execution.block:
        slabs = min(slabs, max(1, _BLOCK_BYTES // (chunk * footprint.state)))
    # Inside a loop, XLA's CPU back end misses its fast kernels for a convolution's gradients.
    stepwise = on_cpu and footprint.convolves
    return Plan(devices, chunk, min(members, slabs * devices * chunk), stepwise)


def _cached_chunk(footprint: Footprint, hardware: Hardware) -> int:
    # Under vmap a convolution becomes a grouped one, for which a CPU has no fast kernel.
    if footprint.convolves:
        return 1
    # Twice the cache, because the footprint counts values that fusion never stores.
    return max(1, 2 * hardware.cache // footprint.training)


def _too_large(chunk: int, needed: int, footprint: Footprint, hardware: Hardware) -> InputError:
    batch = "eval" if footprint.evaluation > footprint.training else "train"
    longest = footprint.longest.get(batch)
    remedy = "lower execution.chunk"
    if chunk == 1:
        remedy = (
            f"shrink the model, the {'longest rows' if longest else 'data'} or {batch}.batch_size"
        )
    return InputError(
        f"{'one member needs' if chunk == 1 else f'a chunk of {chunk} members needs'} about "
        f"{gigabytes(needed)} of memory{f' for rows of {longest}' if longest else ''}, "
        f"but {gigabytes(hardware.memory)} can be used; {remedy}, or raise execution.memory_gb "
        "if there is more"
    )
