"""Times commands on several allocators, interleaved, so that a drift of the machine hits all alike."""

import os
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


def run_once(allocator: Allocator, command: list[str], together: bool) -> tuple[Cost, bytes] | None:
    # A child of this process would inherit Python's own peak, hence time(1).
    with tempfile.NamedTemporaryFile("r") as usage:
        wrapper = ["/usr/bin/time", "-f", "%M %U %S", "-o", usage.name, "timeout", "600"]
        words = [*wrapper, *allocator.command(["PYTHONMALLOC=malloc", *command])]
        if together:
            words = pinned(CORES[0], words)
        start = time.perf_counter()
        done = subprocess.run(words, check=False, stdin=subprocess.DEVNULL, capture_output=True)
        elapsed = time.perf_counter() - start
        errors = done.stderr.decode(errors="replace")
        if done.returncode or REPORT in errors:
            allocator.explain(command, f"status {done.returncode}: {errors}")
            return None
        peak, user, system = map(float, usage.read().split())
        return Cost(user + system if together else elapsed, peak / 1024), done.stdout


def costs(
    title: str, command: list[str], allocators: list[Allocator], runs: int, together: bool
) -> dict[Allocator, Cost]:
    warm_up = run_once(Allocator("glibc"), command, together)
    if warm_up is None:
        sys.exit(f"{title} fails on glibc: is {command[0]} installed?")

    def measure(allocator: Allocator) -> Cost | None:
        result = run_once(allocator, command, together)
        if result and result[1] != warm_up[1]:
            allocator.explain(command, "its output differs from that on glibc")
            return None
        return result[0] if result else None

    return summarize(interleave(title, allocators, runs, measure, together))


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
