"""Measures Turnbridge against its peers, on release builds, and prints a Markdown table of ratios."""

import argparse
import os
import platform
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from . import agent, bridge, footprint, gateway, rust_tests, table, worker
from .process import ResourceScope

BENCHMARK_GROUPS: dict[str, Callable[[ResourceScope], None]] = {
    "burst": bridge.measure_burst,
    "paced": bridge.measure_paced,
    "turns": bridge.measure_turns,
    "long-turn": bridge.measure_long_turn,
    "proxy": worker.measure_proxy,
    "deltas": agent.measure_deltas,
    "steps": agent.measure_steps,
    "standby": footprint.measure_standby,
    "start": footprint.measure_start,
    "tls": worker.measure_tls,
    "open-turns": worker.measure_open_turns,
    "cli": worker.measure_cli,
    "search": agent.measure_search,
    "listing": gateway.measure_listing,
    "tasks": gateway.measure_tasks,
    "gateway": rust_tests.measure_gateway,
    "sandbox": rust_tests.measure_sandbox,
    "checkout": rust_tests.measure_checkout,
    "cluster": rust_tests.measure_cluster,
}


def describe_hardware() -> str:
    cpu_model = Path("/proc/cpuinfo").read_text().partition("model name")[2].split("\n")[0].strip(":\t ")
    cpu_description = f"{os.cpu_count()} x {cpu_model or platform.machine()}"
    return f"{cpu_description}, Linux {platform.release()}, load {os.getloadavg()[0]:.1f}"


def main() -> int:
    group_help = "\n".join(f"  {name:12}{group.__doc__}" for name, group in BENCHMARK_GROUPS.items())
    parser = argparse.ArgumentParser(
        "tests/bench",
        description=__doc__,
        epilog=f"groups:\n{group_help}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("groups", nargs="*", metavar="GROUP", help="the groups to run [default: all]")
    group_names = parser.parse_args().groups or list(BENCHMARK_GROUPS)
    if unknown_groups := [name for name in group_names if name not in BENCHMARK_GROUPS]:
        parser.error(f"there is no group {unknown_groups[0]}; the groups are {', '.join(BENCHMARK_GROUPS)}")

    # Handle SIGTERM like Ctrl-C, so that each scope kills its servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Each open turn is a socket.
    max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    print(f"{describe_hardware()}\n\n{table.TABLE_HEADER}", flush=True)
    failed_groups = []
    for name in group_names:
        try:
            with ResourceScope() as scope:
                BENCHMARK_GROUPS[name](scope)
        except Exception:  # noqa: BLE001 - one failed group must not stop the others
            traceback.print_exc()
            failed_groups.append(name)
    if failed_groups:
        print(f"\nThese groups could not be measured: {', '.join(failed_groups)}", file=sys.stderr)
    return bool(failed_groups)


sys.exit(main())
