"""Compares the host without a model (the bridge) with a minimal axum server (the floor) and the official SDKs."""

import json
import statistics
from functools import partial

from . import servers
from .process import Command, ResourceScope
from .servers import FLOOR_LABEL, LoadSpec, Server
from .table import TURNBRIDGE_LABEL, Comparison, measure_medians, print_comparison

PACED_LOAD = LoadSpec(250, gap_ms=20, streams=32)


def _start_servers(scope: ResourceScope, peers: dict[str, Command]) -> dict[str, Server]:
    commands = {FLOOR_LABEL: servers.build_floor_command(), **peers}
    return {TURNBRIDGE_LABEL: servers.start_bridge(scope)} | {
        name: Server(scope, command) for name, command in commands.items()
    }


def measure_burst(scope: ResourceScope) -> None:
    """The bridge: CPU per event, with no delay between events."""
    servers_by_name = _start_servers(scope, servers.build_sdk_commands())
    # The fast servers run more turns, so that a sample is long enough to measure.
    loads = {
        name: LoadSpec(10_000, turns=30 if name in (TURNBRIDGE_LABEL, FLOOR_LABEL) else 1) for name in servers_by_name
    }
    cpu_seconds = measure_medians(
        {name: partial(servers_by_name[name].measure_cpu_per_delta, load) for name, load in loads.items()}
    )
    print_comparison(
        "Bridge, burst of 10,000: CPU per event", cpu_seconds, "us", below={"Rust SDK": 15}, within={FLOOR_LABEL: 2.5}
    )


def measure_paced(scope: ResourceScope) -> None:
    """The bridge: CPU per event, with 32 streams of events 20 ms apart."""
    storing_sdks = servers.build_sdk_commands(keep_events=True)
    servers_by_name = _start_servers(scope, {"Rust SDK": servers.build_sdk_commands()["Rust SDK"], **storing_sdks})
    cpu_seconds = measure_medians(
        {name: partial(server.measure_cpu_per_delta, PACED_LOAD) for name, server in servers_by_name.items()}, rounds=3
    )
    best_storing_sdk = min(storing_sdks, key=lambda name: cpu_seconds[name])
    print_comparison(
        "Bridge, events 20 ms apart: CPU per event",
        cpu_seconds,
        "us",
        below={best_storing_sdk: 15},
        within={FLOOR_LABEL: 1.25},
    )


def measure_turns(scope: ResourceScope) -> None:
    """The bridge: CPU and latency of one-event turns."""
    servers_by_name = _start_servers(scope, servers.build_sdk_commands())
    turn_counts = {name: 320 if "Python" in name else 6400 for name in servers_by_name}
    loads = {name: LoadSpec(1, streams=32, turns=turn_counts[name] // 32) for name in servers_by_name}
    cpu_seconds = measure_medians(
        {name: partial(servers_by_name[name].measure_cpu_per_delta, load) for name, load in loads.items()}
    )
    print_comparison("Bridge, one-event turns, 32 at once: CPU per turn", cpu_seconds, "us", below={"Rust SDK": 2})

    def measure_latency(server: Server) -> float:
        return float(statistics.median(json.loads(server.run_load(LoadSpec(1, turns=2000)).output)))

    seconds = measure_medians(
        {name: partial(measure_latency, servers_by_name[name]) for name in (TURNBRIDGE_LABEL, FLOOR_LABEL, "Rust SDK")}
    )
    print_comparison("Bridge, one-event turns, one at a time: latency, p50", seconds, "us")


def measure_long_turn(scope: ResourceScope) -> None:
    """The bridge: CPU per event in a turn of a million events, compared with turns of 10,000."""
    short_turn_host, long_turn_host = servers.start_bridge(scope), servers.start_bridge(scope)
    cpu_seconds = measure_medians(
        {
            TURNBRIDGE_LABEL: partial(long_turn_host.measure_cpu_per_delta, LoadSpec(1_000_000)),
            "turns of 10,000": partial(short_turn_host.measure_cpu_per_delta, LoadSpec(10_000, turns=100)),
        }
    )
    print_comparison(
        "Bridge, a turn of 1,000,000 events: CPU per event", cpu_seconds, "us", within={"turns of 10,000": 1.2}
    )
    Comparison(
        "The same: peak RSS, over six such turns", long_turn_host.read_megabytes("VmHWM"), "MB"
    ).print_single_row()
