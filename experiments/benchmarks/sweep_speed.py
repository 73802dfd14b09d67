"""Member-steps per second of the `anchor` sweep, against PyTorch loops on the same cores.

python -m experiments.benchmarks.sweep_speed [--rounds 9]
"""

import argparse
import contextlib
import importlib.metadata
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

# Workers import this module again and must not pay for JAX, so it is imported in functions.
if TYPE_CHECKING:
    from compjax.workflows.groups import Group
    from experiments.benchmarks.measure import Contender


def main() -> None:
    """Prints the figures as Markdown."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", type=int, default=100, help="per member and round")
    parser.add_argument("--no-command", action="store_true", help="skip the whole command")
    args = parser.parse_args()

    import compjax
    from compjax.presets.fields import to_fields
    from compjax.training.devices import core_count
    from compjax.training.grid import Grid
    from compjax.workflows.groups import Given, build_groups
    from experiments.benchmarks import measure

    compjax.use_all_cores()
    fields = to_fields(compjax.get_config("anchor"))
    (group,) = build_groups(fields, Grid.parse(fields["grid"]), Given())
    sweep, compile_seconds, flops = _sweep(group, args.steps)

    with contextlib.ExitStack() as stack:
        baselines = {
            f"PyTorch{', tuned' * tuned}, {how}": stack.enter_context(
                _torch(group, tuned, processes, 2 * args.steps)
            )
            for tuned in (False, True)
            for how, processes in (("one run at a time", 0), ("a process per core", core_count()))
        }
        peak = measure.matmul_peak(group.learner.settings.train.matmul_precision)
        rates = measure.race({"compjax": sweep, "peak": peak, **baselines}, args.rounds)

    print(f"{measure.hardware()}; PyTorch {importlib.metadata.version('torch')} on the CPU.")
    print(f"Median (range) of {args.rounds} interleaved rounds.\n")
    print("| training | member-steps per second | compjax is faster by |\n|---|---|---|")
    print(f"| compjax | {measure.spread(rates['compjax'])} | |")
    for name in baselines:
        ratio = measure.spread(measure.ratios(rates["compjax"], rates[name]), 1, "×")
        print(f"| {name} | {measure.spread(rates[name])} | {ratio} |")

    shares = [100 * flops * r for r in measure.ratios(rates["compjax"], rates["peak"])]
    print(f"\n- Compilation: {compile_seconds:.1f} s, once for the grid.")
    print(
        f"- Share of matmul peak: {measure.spread(shares, unit='%')}, for {flops / 1e6:.0f} MFLOP "
        f"a member-step and a peak of {statistics.median(rates['peak']) / 1e9:.0f} GFLOP/s."
    )
    if not args.no_command:
        seconds = _whole_command()
        rate = len(group.members) * group.learner.settings.train.steps / seconds
        plain = statistics.median(rates["PyTorch, one run at a time"])
        print(
            f"- The whole command, with start-up, compilation, evaluation, checkpoints and report: "
            f"{seconds:.0f} s, or {rate / plain:.1f}× the bare PyTorch loop's rate."
        )


def _sweep(group: "Group", steps: int) -> tuple["Contender", float, int]:
    """The path that `run_sweep` trains on, with the plan that it would choose."""
    import jax
    import numpy as np

    from compjax.tasks.rows import take_rows
    from compjax.training import devices
    from compjax.training.engine import Engine
    from compjax.training.grid import as_arrays
    from compjax.training.plan import choose_plan
    from compjax.training.population import Population
    from experiments.benchmarks.measure import matmul_flops

    learner, members = group.learner, group.members
    execution = learner.settings.execution
    plan = choose_plan(len(members), group.traced.footprint, devices.detect(execution), execution)
    population = Population(Engine(learner, plan), members)
    began = time.perf_counter()
    population.engine.compile(group.traced.state, population.values[0])
    compile_seconds = time.perf_counter() - began
    population.initialize()

    def work() -> float:
        population.advance(0, steps)
        return steps * len(members)

    args = group.traced.state, take_rows(as_arrays(members), 0), learner.shared
    step = jax.make_jaxpr(learner.advance)(*args, np.int32(0), np.int32(1))
    return work, compile_seconds, matmul_flops(step.jaxpr)


@contextlib.contextmanager
def _torch(group: "Group", tuned: bool, processes: int, steps: int) -> Iterator["Contender"]:
    """Single-threaded worker processes; or, for 0 of them, one with PyTorch's own threads."""
    learner: Any = group.learner
    tokens, labels = learner.task.splits["train"]
    recipe = {
        name: getattr(learner.model, name) for name in ("vocab_size", "width", "depth", "heads")
    }
    recipe |= {name: group.members[0][name] for name in ("learning_rate", "weight_decay")}
    recipe |= {"tokens": tokens, "labels": labels, "tuned": tuned}
    recipe["batch_size"] = learner.settings.train.batch_size

    context, pipes, workers = multiprocessing.get_context("spawn"), [], []
    for _ in range(processes or 1):
        ours, theirs = context.Pipe()
        workers.append(
            context.Process(target=_serve, args=(recipe, 1 if processes else None, theirs))
        )
        workers[-1].start()
        theirs.close()
        pipes.append(ours)

    def work(steps: int = steps) -> float:
        for pipe in pipes:
            pipe.send(steps)
        return sum(pipe.recv() for pipe in pipes)

    try:
        work(1)  # Waits until they have started.
        yield work
    finally:
        for worker in workers:
            worker.terminate()
            worker.join()


def _serve(recipe: dict[str, Any], threads: int | None, pipe: Any) -> None:
    from experiments.benchmarks import torch_anchor

    torch_anchor.serve(torch_anchor.Recipe(**recipe), threads, pipe)


def _whole_command() -> float:
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        command = [sys.executable, "-m", "compjax", "sweep", "anchor", "--out", out]
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - began


if __name__ == "__main__":
    main()
