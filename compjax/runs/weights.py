"""One member's saved weights: at a checkpoint, or at its selected step."""

from compjax.errors import InputError, listing, require, warn
from compjax.runs.arrays import DamagedError
from compjax.runs.checkpoints import Stack, checkpoints_of, final_weights
from compjax.runs.ledger import Ledger


def selected_step(ledger: Ledger, member: int) -> int | None:
    """With `train.select`, its best step, once it has ended without diverging."""
    for block in ledger.history(member)[-1:]:
        if block.selected and block.diverged[place := block.members.index(member)] is None:
            return block.selected[place]
    return None


def saved_steps(ledger: Ledger, member: int) -> list[int]:
    """Its checkpoint steps, with the selected one."""
    saved = [c.step for c in checkpoints_of(ledger.root, ledger.history(member))]
    selected = selected_step(ledger, member)
    return sorted({*saved, selected}) if saved and selected is not None else saved


def member_weights(ledger: Ledger, member: int, step: int | None) -> tuple[int, Stack]:
    """A step, and the member's `(1, ...)` weights there. See `Run.snapshot`."""
    checkpoints = checkpoints_of(ledger.root, ledger.history(member))
    require(checkpoints, f"member {member} has no checkpoints: they are off, or it has not run")
    selected = selected_step(ledger, member)
    if selected is not None and step in (None, selected):
        try:
            return selected, final_weights(ledger, [member])[0]
        except DamagedError as error:
            raise InputError(
                f"member {member}'s selected weights are missing or damaged ({error}); "
                "run the sweep again to remake them"
            ) from error

    chosen = [c for c in checkpoints if step is None or c.step == step]
    if not chosen:
        steps = listing(saved_steps(ledger, member), most=60)
        raise InputError(f"member {member} has no checkpoint at step {step}; it has {steps}")
    block = ledger.history(member)[-1]
    is_ok = block.finished and None in block.diverged
    problem = "is missing" if is_ok and checkpoints[-1].step < block.step else None
    for checkpoint in reversed(chosen):
        try:
            weights = checkpoint.read("weights", [member])
        except DamagedError as error:
            if not checkpoint.folder.exists():  # A running sweep has just pruned it.
                return member_weights(ledger, member, step)
            problem = f"is damaged ({checkpoint.folder}: {error})"
            continue
        if problem and step is None:
            warn(f"member {member}'s last checkpoint {problem}; using step {checkpoint.step}")
        return checkpoint.step, weights
    raise InputError(f"member {member}'s checkpoint {problem}; use another step")
