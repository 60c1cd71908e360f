"""Child processes with an empty environment, and their resource usage."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

Command = Sequence[object]


class ResourceScope(ExitStack):
    """Owns processes and directories, and disposes of them on exit."""

    def create_directory(self) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="turnbridge-bench-")))


@contextmanager
def _capture_stderr() -> Iterator[IO[bytes]]:
    """Yields a temporary log file, and prints its end if the block raises."""
    with tempfile.TemporaryFile() as log:
        try:
            yield log
        except Exception:
            log.seek(0)
            sys.stderr.buffer.write(log.read()[-2000:])
            raise


class Process:
    """A program that runs until its scope ends."""

    def __init__(self, scope: ResourceScope, command: Command, env: dict[str, str] | None = None) -> None:
        arguments, pipe = [str(argument) for argument in command], subprocess.PIPE
        log = scope.enter_context(_capture_stderr())
        self.start_time = time.perf_counter()
        child = scope.enter_context(subprocess.Popen(arguments, env=env or {}, stdin=pipe, stdout=pipe, stderr=log))
        scope.callback(child.kill)
        assert child.stdin and child.stdout
        self.pid, self.input, self.output = child.pid, child.stdin, child.stdout

    def read_line(self) -> str:
        line = self.output.readline()
        if not line:
            raise EOFError(f"process {self.pid} ended early")
        return line.decode().strip()

    def read_cpu_seconds(self) -> float:
        """Seconds of user and system time so far, of all threads, also those that have ended."""
        # Linux's id for a process's CPU clock, as clock_getcpuclockid(3) gives it.
        return time.clock_gettime(~self.pid << 3 | 2)

    def read_megabytes(self, field: str) -> float:
        """Reads `field`, such as VmRSS, from /proc/PID/status."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) / 1024


@dataclass
class ProcessResult:
    output: bytes
    seconds: float
    cpu_seconds: float


def run_process(command: Command, env: dict[str, str] | None = None, cwd: Path | None = None) -> ProcessResult:
    """Runs `command` and raises if it fails. Its CPU time includes the children that it waited for."""
    arguments, devnull, pipe = [str(argument) for argument in command], subprocess.DEVNULL, subprocess.PIPE
    with _capture_stderr() as log:
        start_time = time.perf_counter()
        with subprocess.Popen(arguments, env=env or {}, cwd=cwd, stdin=devnull, stdout=pipe, stderr=log) as child:
            assert child.stdout
            output = child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - start_time
        if status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), arguments)
    return ProcessResult(output, seconds, usage.ru_utime + usage.ru_stime)
