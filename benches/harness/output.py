"""Progress, Markdown tables, and their place in a page of docs/."""

import os
import platform
import re
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

FAILED = "failed"
STARTED = time.monotonic()


def progress(text: str) -> None:
    """Rewrites one line on a terminal, and adds a line to a log."""
    minutes, seconds = divmod(int(time.monotonic() - STARTED), 60)
    end = "\x1b[K\r" if sys.stderr.isatty() else "\n"
    print(f"[{minutes}:{seconds:02}] {text}", end=end, file=sys.stderr, flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Padded, so that it reads as well in a terminal."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"|{' |'.join(map(str.ljust, cells, widths))}".rstrip() for cells in lines)


def machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    kernel = ".".join(platform.release().split(".")[:2])
    processor = model[1] if model else platform.machine()
    return f"{processor}, {len(os.sched_getaffinity(0))} cores, Linux {kernel}, {' '.join(platform.libc_ver())}"


def holds(page: Path, section: str) -> bool:
    return f"<!-- begin {section} -->" in page.read_text()


def store(page: Path, section: str, text: str) -> None:
    """Replaces what stands between the section's two markers."""
    begin, end, old = f"<!-- begin {section} -->", f"<!-- end {section} -->", page.read_text()
    page.write_text(f"{old[: old.index(begin)]}{begin}\n{text}\n{old[old.index(end) :]}")
