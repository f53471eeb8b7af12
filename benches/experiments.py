#!/usr/bin/env python3
"""Repeats the papers' security experiments on the built library, beside glibc and other hardened allocators.

    benches/experiments.py --write                    the tables of docs/experiments.md
    benches/experiments.py bugs -a strict --runs 50   one section on one allocator

--runs is the number of fresh processes behind each rate. Nothing is timed, so the machine may be busy.
"""

import math
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from harness import build, cli
from harness.allocators import EVERY, PRESETS, Allocator, paper
from harness.cli import Choices
from harness.output import FAILED, progress, table

PAGE = build.ROOT / "docs/experiments.md"
SIZES = [16, 100, 1000, 4096, 30_000, 200_000]
LARGE = 3_000_000
ROUNDS = 500
TARGETS = [1, 64]
HARM = 3  # the exit status of a probe whose bug reached another block


def entrants(choices: Choices, usual: list[str], *papers: str) -> list[Allocator]:
    return choices.allocators(usual, base=None) + ([] if choices.named else list(map(paper, papers)))


def cases(probe: str) -> list[str]:
    return Allocator("glibc").run(probe).stdout.split()


def repeat(allocator: Allocator, runs: int, *words: object) -> list[subprocess.CompletedProcess[str]]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda _: allocator.run(*words), range(runs)))


def percent(share: float) -> str:
    """Never rounds to 0% or 100%, which are claims."""
    return f"{share:.1%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:.0%}"


def ladder() -> list[int]:
    """Sizes closer together than the size classes, and on into the large blocks."""
    sizes = [8]
    while sizes[-1] < 230_000:
        sizes.append(sizes[-1] + (16 if sizes[-1] < 512 else sizes[-1] // 8))
    return sizes


def entropy(choices: Choices) -> str:
    """Guarder, Figure 4: bits of an address and of a slot, at every size class in four phases"""
    sizes, draws, rows = [*ladder(), LARGE], 2 * choices.runs, []
    bands = {"to 128 B": 128, "to 1 KiB": 1024, "to 4 KiB": 4096, "to 32 KiB": 32768, "to 256 KiB": sizes[-2]}
    bands["3 MB"] = sizes[-1]
    for allocator in entrants(choices, [*PRESETS, "entropy=11"], "Guarder"):
        progress(f"entropy: {allocator.name}")
        done = allocator.run(build.probe("entropy.c"), "phases", draws, *sizes)
        if done.returncode:
            allocator.explain(done.args, done.stderr)
            rows.append([allocator.name, *[FAILED] * len(bands)])
            continue
        readings: dict[str, list[tuple[float, float]]] = {band: [] for band in bands}
        for _phase, size, address, slot in map(str.split, done.stdout.splitlines()):
            band = next(name for name, most in bands.items() if int(size) <= most)
            readings[band].append((float(address), float(slot)))
        least = ("/".join(f"{min(bits):.1f}" for bits in zip(*column)) for column in readings.values())
        rows.append([allocator.name, *least])
    caption = (
        f"Address bits / slot bits: the least reading among {len(sizes)} sizes in four phases, {draws} draws each."
        f" {math.log2(math.comb(draws, 2)):.1f} means that at most two agreed."
    )
    return f"{table(['', *bands], rows)}\n\n{caption}"


def guesses(choices: Choices) -> str:
    """bits left to an attacker who guesses from past addresses, and the soonest reuse, on any allocator"""
    bits, waits = [], []
    for allocator in entrants(choices, EVERY):
        progress(f"guesses: {allocator.name}")
        readings = [allocator.numbers(build.probe("entropy.c"), "guesses", size) for size in SIZES]
        bits.append([allocator.name, *("{:.0f} / {:.0f} / {:.0f}".format(*it) if it else FAILED for it in readings)])
        waits.append([allocator.name, *(f"{it[3]:,.0f}" if it else FAILED for it in readings)])
    header = ["bytes", *(f"{size:,}" for size in SIZES)]
    return (
        f"{table(header, bits)}\n\n"
        "Bits of: when a freed address returns / when its memory does / where the next block lies.\n\n"
        f"{table(header, waits)}\n\n"
        "The soonest that freed memory came back, in allocations: 1 is at once. The search ends at 4,096."
    )


def patrol(choices: Choices) -> str:
    """calls until the overflow of a block that is never freed is found"""
    heaps, runs, rows = [1000, 100_000], max(1, choices.runs // 10), []
    for allocator in entrants(choices, PRESETS):
        progress(f"patrol: {allocator.name}")
        row = [allocator.name]
        for live in heaps:
            calls = [int(it.stdout or -1) for it in repeat(allocator, runs, build.probe("patrol.c"), "calls", live)]
            row.append(FAILED if -1 in calls else f"{statistics.median(calls):,.0f} / {max(calls):,}")
        rows.append(row)
    header = ["", *(f"{live:,} live blocks" for live in heaps)]
    return f"{table(header, rows)}\n\nCalls until the report: the median / the most in {runs} runs."


def share_and_period(share: float, repeated: float) -> str:
    # A handful of marks, such as the slots that are not handed out yet, says nothing about a period.
    return f"{share:.1%} ({repeated:.0%})" if share >= 0.001 else "0.0%"


def gaps(choices: Choices) -> str:
    """shares of guard pages and of unused slots, and whether they have a period"""
    layout, rows = build.probe("layout.c"), []
    columns = {
        "guards among 100 B": ["guards", 100, 400_000],
        "3 kB": ["guards", 3000, 20_000],
        "30 kB": ["guards", 30_000, 20_000],
        "unused slots": ["unused", 400_000],
    }
    usual = [*PRESETS, "guard_ratio=2%,overprovision=1/32", "guard_ratio=50%,overprovision=1/2"]
    for allocator in entrants(choices, usual):
        progress(f"gaps: {allocator.name}")
        readings = (allocator.numbers(layout, *words) for words in columns.values())
        rows.append([allocator.name, *(share_and_period(*shares) if shares else FAILED for shares in readings)])
    caption = "In brackets, the share at the best of 128 distances from a known one. A period would make it 100%."
    return f"{table(['', *columns], rows)}\n\n{caption}"


def leaks(choices: Choices) -> str:
    """what ASLR, an address or a leaked canary gives away"""
    layout, rows = build.probe("layout.c"), []
    for allocator in entrants(choices, EVERY):
        progress(f"leaks: {allocator.name}")
        starts = [done.stdout.split() for done in repeat(allocator, choices.runs, layout, "order")]
        sizes = [allocator.numbers(layout, "sizes") for _ in range(5)]
        canaries = allocator.numbers(layout, "canaries")
        row = [f"{len(set(column))}" for column in zip(*starts)] or [FAILED] * 2
        row += [percent(statistics.mean(c)) for c in zip(*filter(None, sizes))] if all(sizes) else [FAILED] * 2
        rows.append([allocator.name, *row, f"{canaries[0]:.0f}" if canaries else FAILED])
    header = ["", "first addresses", "orders of sizes", "size from low bits", "size from nearness", "canary bits"]
    return (
        f"{table(header, rows)}\n\nThe first two columns count distinct results in {choices.runs} runs with ASLR off."
    )


def outcomes(allocator: Allocator, runs: int, *words: object) -> str:
    if allocator.numbers(*words, "control") is None:
        return FAILED
    statuses = [done.returncode for done in repeat(allocator, runs, *words)]
    stopped, harmed = sum(status < 0 for status in statuses), statuses.count(HARM)
    if stopped + harmed + statuses.count(0) < runs:
        return FAILED
    count, name = (harmed, "**harm**") if harmed else (stopped, "stop") if stopped else (runs, "silent")
    return name if count == runs else f"{percent(count / runs)} {name}"


def bugs(choices: Choices) -> str:
    """Guarder, Table 6, and FreeGuard, Table 5: the outcome of each kind of bug"""
    program, columns, rows = build.probe("bugs.c"), entrants(choices, [*EVERY, "sweep=on"]), []
    for case in choices.keep(cases(program)):
        progress(f"bugs: {case}")
        rows.append([f"`{case}`", *(outcomes(allocator, choices.runs, program, case) for allocator in columns)])
    return f"{table(['', *(allocator.name for allocator in columns)], rows)}\n\n{choices.runs} runs a cell."


def detected_and_hit(runs: list[subprocess.CompletedProcess[str]]) -> str:
    statuses = [done.returncode for done in runs]
    if any(status > 0 and status != HARM for status in statuses):
        return FAILED
    detected, hit = sum(status < 0 for status in statuses), statuses.count(HARM)
    return f"{percent(detected / len(runs))}/{percent(hit / len(runs))}".replace("%", "")


def dangling(choices: Choices) -> str:
    """S2malloc, Table 2: repeated writes through a dangling pointer"""
    program, rows = build.probe("dangling.c"), []
    attacks = [(case, targets) for case in choices.keep(cases(program)) for targets in TARGETS]
    for allocator in entrants(choices, EVERY, "S2malloc"):
        progress(f"dangling: {allocator.name}")
        runs = (repeat(allocator, choices.runs, program, *attack, ROUNDS) for attack in attacks)
        rows.append([allocator.name, *map(detected_and_hit, runs)])
    header = ["", *(f"`{case}`, {targets}" for case, targets in attacks)]
    return f"{table(header, rows)}\n\nPercent detected first / percent hit first, of {choices.runs} runs."


if __name__ == "__main__":
    sys.exit(cli.main(__doc__, [bugs, patrol, dangling, entropy, guesses, gaps, leaks], PAGE, runs=200))
