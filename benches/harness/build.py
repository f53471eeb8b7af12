"""Builds the library and the C and C++ programs, under target/."""

import functools
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
WORKLOADS = ROOT / "benches/workloads"


@functools.cache
def library() -> Path:
    """An up-to-date libguarder.so."""
    cargo = ["cargo", "build", "--quiet", "--release", "--package=guarder-ffi"]
    subprocess.run([*cargo, f"--target-dir={TARGET}"], cwd=ROOT, check=True)
    return TARGET / "release/libguarder.so"


@functools.cache
def program(source: Path, *flags: str) -> str:
    output = TARGET / "benches" / source.stem
    output.parent.mkdir(parents=True, exist_ok=True)
    compiler = "cc" if source.suffix == ".c" else "c++"
    unfinished = output.with_suffix(f".{os.getpid()}")  # another command may be running the program
    subprocess.run([compiler, "-O2", "-pthread", source, *flags, "-o", unfinished], check=True)
    return str(unfinished.replace(output))


def workload(file: str) -> str:
    # Otherwise the compiler removes the very calls being timed.
    return program(WORKLOADS / file, "-fno-builtin-malloc", "-fno-builtin-free")


def probe(file: str) -> str:
    flags = ["-w", "-fno-builtin", "-U_FORTIFY_SOURCE", "-D_GNU_SOURCE", f"-I{ROOT}/tests/programs", "-lm"]
    return program(ROOT / "benches/probes" / file, *flags, "-ftree-vectorize", "-march=native")
