"""How many members to vmap, on how many devices, and how many to hold at once.

A *lane* is one device, or the few *shards* that share a member's batch. A *chunk* is the members
that one lane vmaps. A *slab* is one chunk per lane: the argument of the compiled program. A
*block* is the slabs that are in memory together and take turns.
"""

import dataclasses
import math
from collections.abc import Mapping

from compjax.errors import InputError, gigabytes, require
from compjax.training.devices import Hardware
from compjax.training.settings import ExecutionSettings

# More state than this on a device saves no time, and makes each checkpoint a longer pause.
_BLOCK_BYTES = 1 << 26
# Temporaries that a shard must have to itself, or adding up gradients costs more than it saves.
_CPU_SHARD_BYTES, _ACCELERATOR_SHARD_BYTES = 1 << 22, 1 << 26


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Bytes that one member needs.

    Attributes:
        state: Its parameters and optimiser state.
        training: The temporaries of a training step.
        evaluation: The temporaries of an evaluation batch.
        shared: The data and given weights, held once per device for all members.
        data: The part of `shared` that could stay on the host.
        batch: The largest batch of it.
        convolves: Whether the step has convolutions.
        longest: For `train` and `eval`, words for the longest row, if lengths differ.
    """

    state: int
    training: int
    evaluation: int
    shared: int
    data: int = 0
    batch: int = 0
    convolves: bool = False
    longest: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def working(self, shards: int) -> int:
        """The temporaries on each shard. Gradients and updates, a state's worth, stay whole."""
        whole = min(self.state, self.training)
        return max(whole + (self.training - whole) // shards, self.evaluation // shards)

    def streamed(self) -> "Footprint":
        """With the rows on the host: one batch is in use while the next arrives."""
        training = self.training + 2 * self.batch
        return dataclasses.replace(self, shared=self.shared - self.data, training=training)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The shape in which a group trains: `block` members at most, in slabs.

    Attributes:
        devices: Of all processes together.
        chunk: Members that a lane vmaps.
        block: Members in memory at once.
        stepwise: Whether the host loops over the steps, and a program takes only one.
        shards: Devices in a lane.
        stream: Whether the training rows stay on the host.
    """

    devices: int
    chunk: int
    block: int
    stepwise: bool = False
    shards: int = 1
    stream: bool = False

    @property
    def slab(self) -> int:
        """Members per call of the compiled program."""
        return self.devices // self.shards * self.chunk


def choose_plan(
    members: int, footprint: Footprint, hardware: Hardware, execution: ExecutionSettings
) -> Plan:
    """The widest chunk that fits a core's cache, or an accelerator's memory, evened out.

    Raises:
        InputError: If one member, or the chunk that was asked for, does not fit in memory; or the
            shards that were asked for do not fit the devices.
    """
    on_cpu, members = hardware.platform == "cpu", min(members, execution.block or members)
    # Saving makes up to three copies of the state on the host, which on a CPU is the same memory.
    held = footprint.state * (4 if on_cpu else 1)
    stream = _streams(footprint, held, hardware, execution)
    footprint = footprint.streamed() if stream else footprint
    shards = execution.shards or _choose_shards(members, footprint, held, hardware)
    working = footprint.working(shards)
    each = held + working

    lanes = _lanes(members, shards, hardware)
    least = min(execution.chunk or 1, math.ceil(members / lanes))
    needed = footprint.shared + least * each
    sharing = math.ceil(shards / hardware.hosts) if on_cpu else 1  # A CPU's devices share memory.
    if needed * sharing > hardware.memory:
        raise _too_large(least, needed * sharing, footprint, hardware)
    if on_cpu and hardware.memory // needed < hardware.devices:
        fewer = dataclasses.replace(hardware, devices=hardware.memory // needed)
        lanes = _lanes(members, shards, fewer)
    room = hardware.memory // (lanes * shards // hardware.hosts if on_cpu else 1) - footprint.shared

    share = math.ceil(members / lanes)
    if execution.chunk:
        chunk = least
    else:
        widest = min(room // each, _cached_chunk(footprint, hardware) if on_cpu else share)
        chunk = math.ceil(share / math.ceil(share / widest))

    slabs = (room - chunk * working) // (chunk * held)
    if not execution.block:
        slabs = min(slabs, max(1, _BLOCK_BYTES // (chunk * footprint.state)))
    # Inside a loop, XLA's CPU back end misses its fast kernels for a convolution's gradients.
    stepwise = on_cpu and footprint.convolves
    block = min(members, slabs * lanes * chunk)
    return Plan(lanes * shards, chunk, block, stepwise, shards, stream)


def _streams(
    footprint: Footprint, held: int, hardware: Hardware, execution: ExecutionSettings
) -> bool:
    """By default, if the rows would take half of the memory, or leave no room for a member."""
    if execution.stream is not None or footprint.data <= 2 * footprint.batch:
        return bool(execution.stream and footprint.data)
    copies = hardware.devices if hardware.platform == "cpu" else 1
    crowded = footprint.shared + held + footprint.working(1) > hardware.memory
    return crowded or 2 * copies * footprint.data > hardware.memory


def _choose_shards(members: int, footprint: Footprint, held: int, hardware: Hardware) -> int:
    """Spare devices, as far as the step is large enough; and more if a member needs them to fit."""
    on_cpu, total = hardware.platform == "cpu", hardware.hosts * hardware.devices
    counts = [n for n in range(1, total + 1) if hardware.hosts == 1 or total % n == 0]
    least = max(_CPU_SHARD_BYTES if on_cpu else _ACCELERATOR_SHARD_BYTES, 2 * footprint.state)
    useful = max(1, min(total // members, footprint.training // least))

    def fits(shards: int) -> bool:
        needed = footprint.shared + held + footprint.working(shards)
        # A CPU's devices share memory, and a process alone may leave all but one lane unused.
        copies = shards if hardware.hosts == 1 else hardware.devices
        return needed * (copies if on_cpu else 1) <= hardware.memory

    fitting = list(filter(fits, counts))
    return max((n for n in fitting if n <= useful), default=min(fitting, default=1))


def _lanes(members: int, shards: int, hardware: Hardware) -> int:
    """Several processes use all of their devices, since each must have as many."""
    total = hardware.hosts * hardware.devices
    require(
        shards <= total and (hardware.hosts == 1 or total % shards == 0),
        f"execution.shards is {shards}, but {total} device{'s' * (total > 1)} can be used; "
        "choose a number that divides them",
    )
    return min(total // shards, members) if hardware.hosts == 1 else total // shards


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
            + ", raise train.microbatches" * (batch == "train")
        )
    return InputError(
        f"{'one member needs' if chunk == 1 else f'a chunk of {chunk} members needs'} about "
        f"{gigabytes(needed)} of memory{f' for rows of {longest}' if longest else ''}, "
        f"but {gigabytes(hardware.memory)} can be used; {remedy}, or raise execution.memory_gb "
        "if there is more"
    )
