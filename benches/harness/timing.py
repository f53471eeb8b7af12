"""Times commands on several allocators, so that the machine's noise hits all alike."""

import os
import queue
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from .allocators import REPORT, Allocator
from .output import progress

T = TypeVar("T")
CORES = sorted(os.sched_getaffinity(0))


class Cost(NamedTuple):
    """Seconds and MiB, or ratios of them."""

    time: float
    memory: float

    def over(self, base: "Cost") -> "Cost":
        return Cost(self.time / base.time, self.memory / base.memory)


def pinned(core: int, command: list[str]) -> list[str]:
    return ["taskset", "--cpu-list", str(core), *command]


def interleave(
    title: str, allocators: list[Allocator], runs: int, measure: Callable[[Allocator], T | None], together: bool = False
) -> dict[Allocator, list[T]]:
    """Each allocator's samples, taken in turn or all at once. One that fails once is left out."""
    samples: dict[Allocator, list[T]] = {allocator: [] for allocator in allocators}
    with ThreadPoolExecutor(len(allocators) if together else 1) as pool:
        for run in range(runs):
            progress(f"{title}: run {run + 1} of {runs}")
            for allocator, sample in list(zip(samples, pool.map(measure, samples), strict=True)):
                if sample is None:
                    del samples[allocator]
                else:
                    samples[allocator].append(sample)
    return samples


def run_once(allocator: Allocator, command: list[str], core: int | None) -> tuple[Cost, bytes] | None:
    """The cost and the output. On one core the time is processor time, and otherwise that of the clock."""
    # A child of this process would inherit Python's own peak, hence time(1).
    with tempfile.NamedTemporaryFile("r") as peak, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        wrapper = ["/usr/bin/time", "-f", "%M", "-o", peak.name, "timeout", "600"]
        words = [*wrapper, *allocator.command(["PYTHONMALLOC=malloc", *command])]
        start = time.perf_counter()
        child = subprocess.Popen(
            words if core is None else pinned(core, words), stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start if core is None else usage.ru_utime + usage.ru_stime
        child.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        errors = err.read().decode(errors="replace")
        if child.returncode or REPORT in errors:
            allocator.explain(command, f"status {child.returncode}: {errors}")
            return None
        return Cost(seconds, int(peak.read()) / 1024), out.read()


def costs(
    title: str, command: list[str], allocators: list[Allocator], runs: int, paired: bool
) -> dict[Allocator, Cost]:
    """The first allocator is the base of the pairs."""
    warm_up = run_once(Allocator("glibc"), command, None)
    if warm_up is None:
        sys.exit(f"{title} fails on glibc: is {command[0]} installed?")

    def measure(allocator: Allocator, core: int | None = None) -> Cost | None:
        result = run_once(allocator, command, core)
        if result and result[1] != warm_up[1]:
            allocator.explain(command, "its output differs from that on glibc")
            return None
        return result[0] if result else None

    if paired:
        return in_pairs(title, allocators, runs, measure)
    return summarize(interleave(title, allocators, runs, measure))


def in_pairs(
    title: str, allocators: list[Allocator], runs: int, measure: Callable[[Allocator, int], Cost | None]
) -> dict[Allocator, Cost]:
    """Each run of a rival shares a core with one of the base. Its cost is the base's, times the median ratio."""
    base, *rivals = allocators
    alone = measure(base, CORES[0])
    if alone is None:
        return {}
    idle_cores: queue.SimpleQueue[int] = queue.SimpleQueue()
    for core in CORES:
        idle_cores.put(core)

    def ratio(rival: Allocator) -> Cost | None:
        core = idle_cores.get()
        with ThreadPoolExecutor(2) as pair:
            its, bases = pair.map(measure, (rival, base), (core, core))
        idle_cores.put(core)
        return its.over(bases) if its and bases else None

    progress(f"{title}: {runs * len(rivals)} pairs")
    with ThreadPoolExecutor(len(CORES)) as pool:
        pending = {rival: [pool.submit(ratio, rival) for _ in range(runs)] for rival in rivals}
    found = {base: alone}
    for rival, futures in pending.items():
        ratios = [it for future in futures if (it := future.result())]
        if len(ratios) == runs:
            slower, larger = map(statistics.median, zip(*ratios, strict=True))
            found[rival] = Cost(alone.time * slower, alone.memory * larger)
    return found


def summarize(results: dict[Allocator, list[Cost]]) -> dict[Allocator, Cost]:
    """The best time, since a busy machine only ever adds to it, and the median peak."""
    return {
        allocator: Cost(min(cost.time for cost in samples), statistics.median(cost.memory for cost in samples))
        for allocator, samples in results.items()
    }


def mean(ratios: Iterable[Cost | None]) -> Cost | None:
    """Geometric. There is none if any workload failed."""
    every = list(ratios)
    passed = [ratio for ratio in every if ratio]
    if not passed or len(passed) < len(every):
        return None
    return Cost(*map(statistics.geometric_mean, zip(*passed, strict=True)))
