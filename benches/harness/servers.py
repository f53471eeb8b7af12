"""Loads a server, and measures its processor time and peak memory.

One server for each allocator runs at the same time, all on one core, with their clients on another. Whatever disturbs
the machine then disturbs all alike. Taking turns instead, two runs of one server differ by tens of percent.
"""

import contextlib
import getpass
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .allocators import REPORT, Allocator
from .timing import CORES, Cost, interleave, pinned, summarize

LOG = "errors.log"

NGINX_CONF = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{ listen 127.0.0.1:{port}; root .; }}
}}
"""

APACHE_CONF = """
LoadModule mpm_event_module /usr/lib/apache2/modules/mod_mpm_event.so
LoadModule authz_core_module /usr/lib/apache2/modules/mod_authz_core.so
ServerName localhost
Listen 127.0.0.1:{port}
User nobody
Group nogroup
DocumentRoot .
DefaultRuntimeDir .
PidFile apache.pid
ErrorLog {log}
"""


class Failure(Exception):
    """The server did not start, died, answered wrongly, or drew a report from guarder."""


@dataclass(frozen=True)
class Setup:
    server: list[str]
    listening: Path  # the server's socket, or a file that it creates once it listens
    client: list[str]
    requests: Callable[[str], int]  # from what the client prints
    preparation: list[str] | None = None  # a client that runs first, and is not timed


class Outcome(NamedTuple):
    requests: int
    cost: Cost


Server = Callable[[Allocator, Path], Setup]


def spare_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return int(spare.getsockname()[1])


def nginx(allocator: Allocator, folder: Path) -> Setup:
    port = spare_port()
    (folder / "index.html").write_text("x" * 613)
    (folder / "nginx.conf").write_text(NGINX_CONF.format(port=port))
    return Setup(
        allocator.command(["/usr/sbin/nginx", "-e", "stderr", "-p", str(folder), "-c", "nginx.conf"]),
        folder / "nginx.pid",
        ["wrk", "-t1", "-c64", "-d3s", f"http://127.0.0.1:{port}/index.html"],
        lambda report: int(report.split(" requests in ")[0].split()[-1]),
    )


def redis(allocator: Allocator, folder: Path, each: int = 15_000, pipeline: int = 1) -> Setup:
    # Debian links Redis to jemalloc, so glibc's allocator too has to be preloaded.
    allocator = replace(allocator, library=allocator.library or Path("libc.so.6"))
    path, commands = folder / "redis.sock", ["set", "get", "lpush", "lpop"]
    settings = ["-t", ",".join(commands), "-n", str(each), "-P", str(pipeline), "-r", "100000", "-d", "64", "--csv"]
    return Setup(
        allocator.command(
            ["redis-server", "--port", "0", "--unixsocket", str(path), "--dir", str(folder), "--save", ""]
        ),
        path,
        ["redis-benchmark", "-s", str(path), *settings],
        lambda _: each * len(commands),
    )


def apache(allocator: Allocator, folder: Path, requests: int = 4_000) -> Setup:
    port = spare_port()
    folder.chmod(0o755)  # started by root, it serves as nobody
    (folder / "index.html").write_text("x" * 613)
    (folder / "index.html").chmod(0o644)
    (folder / "apache.conf").write_text(APACHE_CONF.format(port=port, log=LOG))
    return Setup(
        # -X keeps all the threads in the one process that is measured.
        allocator.command(["/usr/sbin/apache2", "-X", "-d", str(folder), "-f", "apache.conf"]),
        folder / "apache.pid",
        ["ab", "-q", "-n", str(requests), "-c", "16", f"http://127.0.0.1:{port}/index.html"],
        lambda _: requests,
    )


def memcached(allocator: Allocator, folder: Path, requests: int = 32_000) -> Setup:
    port, pid = spare_port(), folder / "memcached.pid"
    return Setup(
        allocator.command(["memcached", "-l", "127.0.0.1", "-p", str(port), "-u", getpass.getuser(), "-P", str(pid)]),
        pid,
        # Its keys hold control characters, which only the binary protocol allows.
        ["memcaslap", "-s", f"127.0.0.1:{port}", "-T", "1", "-c", "16", "-x", str(requests), "--binary"],
        lambda _: requests,
    )


def mariadb(allocator: Allocator, folder: Path, transactions: int = 2_500) -> Setup:
    path, pid = folder / "mariadb.sock", folder / "mariadb.pid"
    (folder / "data/sbtest").mkdir(parents=True)  # an empty database
    server = ["/usr/sbin/mariadbd", "--no-defaults", "--skip-networking", "--skip-grant-tables"]
    server += [f"--user={getpass.getuser()}", f"--datadir={folder}/data", f"--tmpdir={folder}"]
    server += [f"--socket={path}", f"--pid-file={pid}", "--innodb-log-file-size=16M"]
    server += ["--innodb-flush-log-at-trx-commit=0"]
    sysbench = ["sysbench", "oltp_read_write", "--db-driver=mysql", f"--mysql-socket={path}", "--table-size=10000"]
    return Setup(
        allocator.command(server),
        pid,
        [*sysbench, "--threads=16", "--rand-type=uniform", "--time=0", f"--events={transactions}", "run"],
        lambda _: transactions,
        preparation=[*sysbench, "prepare"],
    )


SERVERS: dict[str, Server] = {
    "nginx": nginx,
    "redis": redis,
    "redis-pipelined": partial(redis, each=80_000, pipeline=16),
}


def is_ready(sign: Path) -> bool:
    """A socket's file appears a moment before anything listens on it."""
    with socket.socket(socket.AF_UNIX) as client:
        return sign.is_file() or client.connect_ex(str(sign)) == 0


@contextlib.contextmanager
def serving(setup: Setup, log: Path) -> Iterator[int]:
    """Runs a server for the length of the block, and gives its process id."""
    with (
        log.open("a") as errors,
        subprocess.Popen(pinned(CORES[0], setup.server), stdout=subprocess.DEVNULL, stderr=errors) as server,
    ):
        try:
            deadline = time.monotonic() + 60
            while not is_ready(setup.listening):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise Failure("it did not start")
                time.sleep(0.01)
            yield server.pid
        finally:
            server.terminate()
    if REPORT in log.read_text(errors="replace"):
        raise Failure("guarder made a report")
    if server.returncode:
        raise Failure(f"it ended with status {server.returncode}")


def processor_seconds(process: int) -> float:
    """Reads the clock that clock_getcpuclockid(3) would name, which also counts threads that have ended."""
    return time.clock_gettime(~process << 3 | 2)


def peak_memory(process: int) -> float:
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    if not peak:
        raise Failure("it ended under load")
    return int(peak[1]) / 1024


def load(client: list[str]) -> str:
    done = subprocess.run(pinned(CORES[-1], client), check=False, capture_output=True, text=True, timeout=120)
    if done.returncode or re.search(r"Non-2xx|Socket errors|Failed requests: +[1-9]|get_misses: [1-9]", done.stdout):
        raise Failure((done.stdout + done.stderr)[-300:])
    return done.stdout


def run_once(name: str, server: Server, allocator: Allocator) -> Outcome | None:
    with tempfile.TemporaryDirectory() as folder:
        setup, log = server(allocator, Path(folder)), Path(folder) / LOG
        try:
            with serving(setup, log) as process:
                if setup.preparation:
                    load(setup.preparation)
                before = processor_seconds(process)
                requests = setup.requests(load(setup.client))
                return Outcome(requests, Cost(processor_seconds(process) - before, peak_memory(process)))
        except (Failure, subprocess.TimeoutExpired) as failure:
            errors = log.read_text(errors="replace")
            telling = errors[errors.index(REPORT) :] if REPORT in errors else errors[-300:]
            allocator.explain([name], f"{failure}\n{telling}")
            return None


def throughput(name: str, allocator: Allocator) -> float | None:
    """Requests in a second of the server's processor time."""
    outcome = run_once(name, SERVERS[name], allocator)
    return outcome.requests / outcome.cost.time if outcome else None


def costs(name: str, server: Server, allocators: list[Allocator], runs: int) -> dict[Allocator, Cost]:
    """For a server whose client makes a fixed number of requests."""

    def measure(allocator: Allocator) -> Cost | None:
        outcome = run_once(name, server, allocator)
        return outcome.cost if outcome else None

    return summarize(interleave(name, allocators, runs, measure, together=True))
