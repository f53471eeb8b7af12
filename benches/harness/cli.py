"""The command line that compare.py and experiments.py share."""

import argparse
import resource
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import allocators, output
from .allocators import Allocator

WALL = (
    "run each program alone and compare the clock. This shows what threads cost one another, but is noisy. Without it,"
    " each run shares one core with a run of the base, and processor times are compared"
)


@dataclass(frozen=True)
class Choices:
    runs: int
    named: list[str]
    only: list[str]
    wall: bool
    folder: Path | None  # where a section may put a file of its own; None without --write

    def allocators(self, usual: Sequence[str] = allocators.EVERY, base: str | None = "glibc") -> list[Allocator]:
        """Those named on the command line, or else the section's own; `base` always comes first."""
        names = [*([base] if base else []), *(self.named or usual)]
        return [allocators.find(name) for name in dict.fromkeys(names)]

    def keep(self, workloads: Collection[str]) -> list[str]:
        kept = [name for name in workloads if not self.only or name in self.only]
        if not kept:
            sys.exit(f"--only leaves none of: {', '.join(workloads)}")
        return kept


Section = Callable[[Choices], str]


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main(
    description: str | None,
    sections: Sequence[Section],
    page: Path,
    runs: int,
    timed: bool = False,
    own_pages: Mapping[Section, Path] | None = None,
) -> int:
    """Runs the chosen sections and prints their tables. The exit status is 1 if any cell failed."""
    known = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(
        description=description,
        epilog="sections:\n" + "\n".join(f"  {name:10}{section.__doc__}" for name, section in known.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="default: all, or with --write those in docs/")
    parser.add_argument("-a", "--allocator", action="append", default=[], metavar="NAME", help=allocators.HELP)
    parser.add_argument("--runs", type=positive, default=runs, help=f"default: {runs}")
    parser.add_argument("--only", metavar="NAME,...", help="keep only these workloads")
    parser.add_argument("--write", action="store_true", help="update the tables that docs/ holds")
    parser.set_defaults(wall=False)
    if timed:
        parser.add_argument("--wall", action="store_true", help=WALL)
    args = parser.parse_args()
    if unknown := set(args.sections) - set(known):
        parser.error(f"no section {min(unknown)}; there are: {', '.join(known)}")

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    only = args.only.split(",") if args.only else []
    choices = Choices(args.runs, args.allocator, only, args.wall, page.parent if args.write else None)
    print(output.machine())
    failed = False
    homes = {name: (own_pages or {}).get(section, page) for name, section in known.items()}
    to_write = [name for name in known if args.write and output.holds(homes[name], name)]
    for name in args.sections or to_write or known:
        text = known[name](choices)
        output.progress(f"{name}: done")
        print(f"\n## {name}\n\n{text}", flush=True)
        failed |= output.FAILED in text
        if name in to_write:
            output.store(homes[name], name, text)
            output.store(homes[name], "machine", f"Measured on: {output.machine()}.")
    if failed:
        print("some runs failed", file=sys.stderr)
    return int(failed)
