"""Benchmarks that are ignored tests, because they need a suite's fixtures. Each prints its own results."""

import os
import subprocess

from . import install
from .process import ResourceScope


def _run_script(script: str, **extra_env: str) -> None:
    programs = [install.build_release(name) for name in ("agent-host", "worker-proxy", "a2a-gateway")]
    env = {"TURNBRIDGE_BIN": str(programs[0].parent), "TURNBRIDGE_CACHE": str(install.SHARED_CACHE_DIRECTORY)}
    print(flush=True)
    subprocess.run(["bash", "-ec", script], cwd=install.REPOSITORY_ROOT, env=os.environ | env | extra_env, check=True)


def _build_test_command(test_binary: str, name: str) -> str:
    return f"tests/run-selected cargo test --workspace --test {test_binary} -- --ignored --nocapture {name}"


def measure_gateway(_: ResourceScope) -> None:
    """The gateway: CPU per event, compared with the Python SDK."""
    _run_script(f"source tests/suites/interop/install; {_build_test_command('gateway', 'cpu_per_event')}")


def measure_sandbox(_: ResourceScope) -> None:
    """A sandboxed command, compared with a bare spawn and bubblewrap."""
    path = f"{os.environ['PATH']}:{install.install_conda_program('bwrap').parent}"
    _run_script(_build_test_command("sandbox", "a_sandboxed_command_beside"), PATH=path)


def measure_checkout(_: ResourceScope) -> None:
    """Checkout and write-back, compared with plain git."""
    # TMPDIR is on tmpfs for both sides: a disk can take minutes to delete the checkouts.
    _run_script(_build_test_command("workflow", "--test-threads=1 bench::"), TMPDIR="/dev/shm")


def measure_cluster(_: ResourceScope) -> None:
    """Acquire to first delta, compared with a cold pod and a bare claim. Same requirements as `tests/e2e cluster`."""
    _run_script(
        "tests/suites/cluster/run acquire_to_first_delta", TURNBRIDGE_TEST_PROFILE="release", TURNBRIDGE_ROUNDS="30"
    )
