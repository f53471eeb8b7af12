#!/usr/bin/env python3
"""Counts the instructions of a malloc and a free with callgrind, and fails if any count is over its ceiling.

`pair` frees each block, of 8 to 128 bytes, before the next; `churn` replaces one of 20,000 blocks of up to 4 KiB.
The counts include about ten instructions of the loop. The ceilings are for x86-64 with AES-NI and AVX2.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import allocators, build, output
from harness.allocators import Allocator

PAIRS = 100_000
LOOPS = ["pair", "churn"]
CEILINGS: dict[str, dict[str, int]] = {
    "default": {"pair": 325, "churn": 380},
    "fast": {"pair": 290, "churn": 335},
}


def count(allocator: Allocator, loop: str, profile: Path) -> float:
    callgrind = ["valgrind", "--tool=callgrind", "--trace-children=yes", f"--callgrind-out-file={profile}"]
    command = allocator.command([build.workload("steady.c"), loop, str(PAIRS)])
    done = subprocess.run(
        [*callgrind, "--toggle-collect=counted", *command], check=False, capture_output=True, text=True
    )
    collected = re.search(r"Collected : ([1-9]\d*)", done.stderr)
    if done.returncode or not collected:
        sys.exit(f"callgrind counted nothing for {loop} on {allocator.name}:\n{done.stderr}")
    return int(collected[1]) / PAIRS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-a", "--allocator", action="append", metavar="NAME", help=allocators.HELP)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the profiles there, for callgrind_annotate")
    parser.add_argument("--write", action="store_true", help="put the table into docs/performance.md")
    args = parser.parse_args()

    rows, excesses = [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for allocator in map(allocators.find, args.allocator or ["glibc", *CEILINGS]):
            row = [allocator.name]
            for loop in LOOPS:
                counted = count(allocator, loop, folder / re.sub(r"\W", "-", f"{allocator.name} {loop}"))
                ceiling = CEILINGS.get(allocator.name, {}).get(loop)
                row.append(f"{counted:.0f} (ceiling {ceiling})" if ceiling else f"{counted:.0f}")
                if ceiling and counted > ceiling:
                    excesses.append(f"{loop} on {allocator.name}: {counted:.1f} instructions, over {ceiling}")
            rows.append(row)
    text = output.table(["instructions a pair", *LOOPS], rows)
    print(text, *excesses, sep="\n")
    if args.write:
        output.store(build.ROOT / "docs/performance.md", "instructions", text)
    return int(bool(excesses))


if __name__ == "__main__":
    sys.exit(main())
