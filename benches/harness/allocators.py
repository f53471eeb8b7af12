"""The allocators under test, and how a command is run on one."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from . import build, peers

PRESETS = ["default", "fast", "strict"]
EVERY = ["glibc", *PRESETS, *peers.BUILDERS]
PAPERS = build.ROOT / "docs/papers.md"
# How guarder begins a report. The exit status would miss one in a child process, or one about a bad option.
REPORT = "guarder: "
HELP = (
    f"repeatable; one of {', '.join(EVERY)}, a value of GUARDER_OPTIONS such as entropy=12,"
    " or the path of any preloadable library, with :OPTIONS after it if wanted"
)


@dataclass(frozen=True)
class Allocator:
    name: str
    library: Path | None = None
    options: str = ""
    is_guarder: bool = False

    def command(self, words: list[str]) -> list[str]:
        """Puts `env` in front, so that tools which wrap the command keep their own allocator."""
        return ["env", f"LD_PRELOAD={self.library or ''}", f"GUARDER_OPTIONS={self.options}", *words]

    def run(self, *words: object) -> subprocess.CompletedProcess[str]:
        command = self.command([str(word) for word in words])
        try:
            return subprocess.run(command, check=False, capture_output=True, text=True, errors="replace", timeout=1800)
        except subprocess.TimeoutExpired as hang:
            return subprocess.CompletedProcess(command, 1, "", f"no end after {hang.timeout:.0f} s")

    def numbers(self, *words: object) -> list[float] | None:
        """What the command prints, or None if it fails."""
        done = self.run(*words)
        if done.returncode:
            self.explain(done.args, done.stderr)
            return None
        return [float(word) for word in done.stdout.split()]

    def explain(self, command: list[str], reason: str) -> None:
        print(f"\n{self.name} failed: {' '.join(command)[:300]}\n{reason.strip()[:600]}", file=sys.stderr)


def guarder(name: str, options: str) -> Allocator:
    return Allocator(name, build.library(), options, is_guarder=True)


def paper(name: str) -> Allocator:
    """Guarder under the option string that the manual gives for a paper."""
    (options,) = re.findall(rf"^\| {name} \| `([^`]+=[^`]+)` \|", PAPERS.read_text(), re.MULTILINE)
    return guarder(f"as {name}", options)


def find(name: str) -> Allocator:
    """Builds what `name` needs. The loader only warns of a bad preload, so that is checked here."""
    path, _, options = name.partition(":")
    if name == "glibc":
        found = Allocator(name)
    elif name in PRESETS:
        found = guarder(name, f"preset={name}")
    elif name in peers.BUILDERS:
        found = Allocator(name, peers.library(name))
    elif Path(path).is_file():
        found = Allocator(f"{Path(path).stem} {options}".strip(), Path(path).resolve(), options)
    elif "=" in name:
        found = guarder(name, name)
    else:
        sys.exit(f"{name}: no such allocator\n{HELP}")
    if "cannot be preloaded" in (complaint := found.run("true").stderr):
        sys.exit(complaint)
    return found
