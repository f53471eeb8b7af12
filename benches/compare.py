#!/usr/bin/env python3
"""Measures guarder's speed and memory beside glibc and other hardened allocators.

    benches/compare.py --write                        the tables of docs/performance.md and docs/papers.md
    benches/compare.py programs -a default -a scudo   one section, two allocators beside glibc

Needs: apt-get install python3 perl lua5.4 sqlite3 jq g++ time nginx-light wrk redis clang-19 libclang-rt-19-dev cmake
and for `papers`: pbzip2 apache2-bin apache2-utils memcached libmemcached-tools mariadb-server-core sysbench
"""

import random
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from operator import truediv
from pathlib import Path
from statistics import median

from harness import allocators, build, chart, cli, timing
from harness.allocators import Allocator
from harness.build import WORKLOADS
from harness.cli import Choices
from harness.output import FAILED, table
from harness.servers import SERVERS, Server, apache, mariadb, memcached, throughput
from harness.servers import costs as server_costs
from harness.timing import Cost

PATTERNS = ["pair", "churn", "churn2", "build", "handoff", "spawn", "buffers", "grow"]
SHAPES = ["zeroed", "scratch", "forks", "polled", "trimmed", "evicting"]
OPTIONS = [
    *(f"entropy={bits}" for bits in (7, 8, 10, 11, 12)),
    *(f"guard_ratio={percent}%" for percent in (2, 5, 20, 50)),
    *(f"overprovision=1/{part}" for part in (32, 16, 4, 2)),
]
MODES = [
    *("sites=4", "sites=exact", "metadata=pkey", "metadata=server", "sweep=on"),
    *("sample=5000", "profile=on", "check_copies=off"),
]
# Time and memory as ratios to the system's allocator. docs/papers.md says where each comes from.
CLAIMS = {
    "FreeGuard": "1.02, 1.20",
    "Guarder": "1.03, 1.27",
    "S2malloc": "1.12, 1.37",
    "Cling": "0.99, 1.03",
    "Heap Server": "1.02, none",
}

Commands = dict[str, list[str]]


def real_programs() -> Commands:
    return {
        "python": ["/usr/bin/python3", f"{WORKLOADS}/records.py"],
        "lua": ["lua5.4", f"{WORKLOADS}/trees.lua"],
        "perl": ["perl", f"{WORKLOADS}/words.pl"],
        "sqlite": ["sqlite3", ":memory:", f".read '{WORKLOADS}/orders.sql'"],
        "jq": ["jq", "-n", "-f", f"{WORKLOADS}/report.jq"],
        "g++": ["g++", "-O0", "-S", "-o", "/dev/null", f"{WORKLOADS}/templates.cc"],
        "containers": [build.workload("containers.cc")],
        "startup": ["sh", "-c", "i=0; while [ $i -lt 300 ]; do ls / >/dev/null; i=$((i+1)); done"],
    }


def applications(folder: Path) -> dict[str, list[str] | Server]:
    """Four of those on which FreeGuard and Guarder were measured, with MariaDB for MySQL."""
    text, chance = folder / "words", random.Random(1)
    words = [chance.randbytes(4).hex() for _ in range(5000)]
    text.write_text(" ".join(chance.choices(words, k=1_000_000)))
    pbzip2 = ["pbzip2", "-p4", "--stdout", str(text)]
    return {"pbzip2": pbzip2, "apache": apache, "memcached": memcached, "mariadb": mariadb}


class Comparison:
    """Commands or servers run on several allocators, of which the first is the base of every ratio."""

    def __init__(
        self, workloads: Mapping[str, list[str] | Server], entrants: list[Allocator], choices: Choices
    ) -> None:
        self.base, *self.rivals = entrants
        method = (
            f"Best time of {choices.runs}, median peak."
            if choices.wall
            else f"Runs share a core in pairs. Median of {choices.runs}."
        )
        clock = "Time" if choices.wall else "Processor time"
        self.caption = f"{clock}, peak memory, as ratios to {self.base.name}. {method}"
        self.header = ["", *(allocator.name for allocator in entrants)]
        self.costs: dict[str, dict[Allocator, Cost]] = {}
        for name in choices.keep(workloads):
            if isinstance(workload := workloads[name], list):
                self.costs[name] = timing.costs(name, workload, entrants, choices.runs, paired=not choices.wall)
            else:
                self.costs[name] = server_costs(name, workload, entrants, choices.runs)
        if any(self.base not in row for row in self.costs.values()):
            sys.exit(f"no ratios without {self.base.name}")

    def ratio(self, workload: str, allocator: Allocator) -> Cost | None:
        row = self.costs[workload]
        return row[allocator].over(row[self.base]) if allocator in row else None

    def mean(self, allocator: Allocator, without: str = "") -> Cost | None:
        return timing.mean(self.ratio(name, allocator) for name in self.costs if name != without)

    def means(self) -> dict[str, list[Cost | None]]:
        """Each kind of mean, for every rival."""
        means = {"geometric mean": [self.mean(rival) for rival in self.rivals]}
        if "startup" in self.costs and len(self.costs) > 1:
            means["without startup"] = [self.mean(rival, without="startup") for rival in self.rivals]
        return means

    def by_workload(self) -> str:
        rows = [
            [name, f"{row[self.base].time:.2f} s, {row[self.base].memory:.0f} MiB"]
            + [cell(self.ratio(name, rival)) for rival in self.rivals]
            for name, row in self.costs.items()
        ]
        if len(rows) > 1:
            rows += [[f"**{title}**", "", *map(cell, means)] for title, means in self.means().items()]
        return f"{table(self.header, rows)}\n\n{self.caption}"

    def by_allocator(self) -> str:
        columns = self.means()
        if "without startup" in columns:
            columns["startup"] = [self.ratio("startup", rival) for rival in self.rivals]
        rows = ([f"`{rival.name}`", *map(cell, cells)] for rival, *cells in zip(self.rivals, *columns.values()))
        return f"{table(['', *columns], rows)}\n\n{self.caption}"


def cell(ratio: Cost | None) -> str:
    return f"{ratio.time:.2f}, {ratio.memory:.2f}" if ratio else FAILED


def programs(choices: Choices) -> str:
    """real programs; with --write, also the chart docs/performance.svg"""
    entrants = choices.allocators()
    comparison = Comparison(real_programs(), entrants, choices)
    if choices.folder:
        points = {allocator: mean for allocator in entrants if (mean := comparison.mean(allocator))}
        title = f"Geometric mean of {len(comparison.costs)} programs; lower left is better"
        (choices.folder / "performance.svg").write_text(chart.scatter(title, points))
    return comparison.by_workload()


def patterns(choices: Choices) -> str:
    """loops that do little but allocate"""
    choices = replace(choices, wall=True)  # pairs would hide what threads cost one another
    commands = {name: [build.workload("patterns.c"), name] for name in PATTERNS}
    return Comparison(commands, choices.allocators([*allocators.PRESETS, "scudo"]), choices).by_workload()


def shapes(choices: Choices) -> str:
    """habits that can be costly: big buffers, fork, mallinfo2, malloc_trim and a limit on address space"""
    commands = {name: [build.workload("shapes.c"), name] for name in SHAPES}
    return Comparison(commands, choices.allocators(), choices).by_workload()


def large(choices: Choices) -> str:
    """blocks of 5 to 25 MiB, replaced at random and filled"""
    return Comparison({"large": [build.workload("patterns.c"), "large"]}, choices.allocators(), choices).by_workload()


def servers(choices: Choices) -> str:
    """throughput of nginx and Redis"""
    entrants, rows = [*choices.allocators(), Allocator("glibc again")], []
    for server in choices.keep(SERVERS):
        rates = timing.interleave(server, entrants, choices.runs, partial(throughput, server), together=True)
        if not (base := rates.get(entrants[0])):
            sys.exit(f"{server} fails on glibc: is it installed?")
        ratios = (f"{median(map(truediv, rates[it], base)):.2f}" if it in rates else FAILED for it in entrants[1:])
        rows.append([server, f"{median(base):,.0f}/s", *ratios])
    caption = (
        "Requests in a second of the server's processor time, as ratios to glibc: higher is better."
        f" Median of {choices.runs}. The last column shows the noise."
    )
    return f"{table(['', *(allocator.name for allocator in entrants)], rows)}\n\n{caption}"


def steady(entrants: list[Allocator], runs: int, *words: object) -> dict[Allocator, list[list[float]]]:
    title, program = " ".join(map(str, words)), build.workload("steady.c")
    return timing.interleave(title, entrants, runs, lambda allocator: allocator.numbers(program, *words))


def latency(choices: Choices) -> str:
    """percentiles of the time that one call takes"""
    entrants, percentiles = choices.allocators([*allocators.EVERY, "sweep=on"]), ["p50", "p99", "p99.9", "p99.99"]
    samples = steady(entrants, choices.runs, "latency")
    rows = []
    for allocator in entrants:
        cells = [f"{median(column):,.0f}" for column in zip(*samples.get(allocator, []))]
        rows.append([allocator.name, *(cells or [FAILED] * len(percentiles))])
    caption = f"Nanoseconds for one `malloc` or `free`, one reading of the clock included. Median of {choices.runs}."
    return f"{table(['', *percentiles], rows)}\n\n{caption}"


def scaling(choices: Choices) -> str:
    """cost of a call at ten times the live heap, and at ten times the threads"""
    entrants = choices.allocators()
    steps = {"20,000 live blocks": (20_000, 1), "200,000": (200_000, 1), "2 threads": (20_000, 2), "20": (20_000, 20)}
    results = [steady(entrants, choices.runs, "scaling", *step) for step in steps.values()]
    rows = []
    for allocator in entrants:
        best = [min(result[allocator])[0] if allocator in result else None for result in results]
        row = [allocator.name]
        for before, after in (best[:2], best[2:]):
            row += [f"{before:.0f}", f"{after:.0f} ({after / before:.2f}x)"] if before and after else [FAILED] * 2
        rows.append(row)
    caption = f"Nanoseconds of processor time for a `free` and a `malloc`. Best of {choices.runs}."
    return f"{table(['', *steps], rows)}\n\n{caption} Each thread holds 20,000 blocks."


def options(choices: Choices) -> str:
    """the programs under other entropy, guards and over-provisioning, beside the default"""
    return Comparison(real_programs(), choices.allocators(OPTIONS, base="default"), choices).by_allocator()


def modes(choices: Choices) -> str:
    """the programs under each optional defence, beside the default"""
    has_keys = "ospke" in Path("/proc/cpuinfo").read_text().split()
    possible = [mode for mode in MODES if has_keys or mode != "metadata=pkey"]
    return Comparison(real_programs(), choices.allocators(possible, base="default"), choices).by_allocator()


def papers(choices: Choices) -> str:
    """each paper's configuration beside its claim, with four of the papers' applications; a third of the runs"""
    choices = replace(choices, runs=max(1, choices.runs // 3))  # one run takes minutes
    claims = {} if choices.named else {allocators.paper(name): claim for name, claim in CLAIMS.items()}
    entrants = [*choices.allocators(["default"]), *claims]
    columns: dict[str, dict[Allocator, str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = real_programs(), applications(Path(folder))
        kept = choices.keep([*ours, *theirs])
        if ours.keys() & kept:
            # The default's figure for these stands in docs/performance.md.
            comparison = Comparison(ours, [*choices.allocators([]), *claims], choices)
            columns["mean of programs"] = {rival: cell(comparison.mean(rival)) for rival in comparison.rivals}
        if theirs.keys() & kept:
            comparison = Comparison(theirs, entrants, choices)
            for name in comparison.costs:
                columns[name] = {rival: cell(comparison.ratio(name, rival)) for rival in comparison.rivals}
    columns["the paper's claim"] = claims
    rows = ([rival.name, *(column.get(rival, "") for column in columns.values())] for rival in entrants[1:])
    return f"{table(['', *columns], rows)}\n\n{comparison.caption} A server runs on all allocators at once."


if __name__ == "__main__":
    SECTIONS = [programs, patterns, shapes, large, servers, latency, scaling, options, modes, papers]
    PAGE = build.ROOT / "docs/performance.md"
    sys.exit(cli.main(__doc__, SECTIONS, PAGE, runs=3, timed=True, own_pages={papers: allocators.PAPERS}))
