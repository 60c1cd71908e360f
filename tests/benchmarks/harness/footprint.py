"""The memory and CPU use of a standby host, and its start-up time."""

import time
from collections.abc import Callable
from functools import partial

from . import copilot, servers
from .copilot import CopilotRuntime
from .process import Command, Process, ResourceScope
from .servers import FLOOR_LABEL, Host, LoadSpec, MockModel, Server, TlsDirectories
from .table import TURNBRIDGE_LABEL, Comparison, measure_medians, print_comparison

IDLE_SECONDS = 10
WITH_TLS_LABEL = "with mutual TLS"


def _check_health(server: Server) -> Server:
    server.send_request("/healthz")
    return server


def _create_starters(tls: TlsDirectories) -> dict[str, Callable[[ResourceScope], Process]]:
    def create_peer_starter(command: Command) -> Callable[[ResourceScope], Process]:
        return lambda scope: _check_health(Server(scope, command))

    return {
        TURNBRIDGE_LABEL: lambda scope: _check_health(Host(scope)),
        WITH_TLS_LABEL: lambda scope: _check_health(Host(scope, tls=tls)),
        copilot.RUNTIME_LABEL: CopilotRuntime,
        **{
            name: create_peer_starter(command)
            for name, command in {**servers.build_sdk_commands(), FLOOR_LABEL: servers.build_floor_command()}.items()
        },
    }


def _compare_with_and_without_tls(
    label: str, measurements: dict[str, float], unit: str, below: dict[str, float]
) -> None:
    tls_measurement = measurements.pop(WITH_TLS_LABEL)
    print_comparison(label, measurements, unit, below=below)
    print_comparison(
        f"The same, {WITH_TLS_LABEL}",
        {TURNBRIDGE_LABEL: tls_measurement} | {name: measurements[name] for name in below},
        unit,
        below=below,
    )


def measure_standby(scope: ResourceScope) -> None:
    """Memory and CPU of a host in standby, and its memory after some turns."""
    processes = {name: start_process(scope) for name, start_process in _create_starters(TlsDirectories(scope)).items()}
    time.sleep(1)
    rss_megabytes = {name: process.read_megabytes("VmRSS") for name, process in processes.items()}
    initial_cpu_seconds = processes[WITH_TLS_LABEL].read_cpu_seconds()
    time.sleep(IDLE_SECONDS)
    idle_cpu_seconds = processes[WITH_TLS_LABEL].read_cpu_seconds() - initial_cpu_seconds
    _compare_with_and_without_tls("Standby RSS", rss_megabytes, "MB", {copilot.RUNTIME_LABEL: 5, "JS SDK": 5})
    Comparison(
        "Of that, not shared between pods (RssAnon)", processes[WITH_TLS_LABEL].read_megabytes("RssAnon"), "MB"
    ).print_single_row()
    Comparison(f"Standby CPU in {IDLE_SECONDS} s", idle_cpu_seconds, "us").print_single_row()

    load = LoadSpec(1_000, turns=8)
    model, peer = MockModel(scope, load), CopilotRuntime(scope)
    host = servers.start_host_with_model(scope, model)
    host.run_load(load)
    for _ in range(load.turns):
        peer.run_turns([peer.create_session(model)], load.deltas)
    rss_megabytes = {
        TURNBRIDGE_LABEL: host.read_megabytes("VmRSS"),
        copilot.RUNTIME_LABEL: peer.read_megabytes("VmRSS"),
    }
    print_comparison("RSS after 8 turns of 1,000 deltas", rss_megabytes, "MB")


def measure_start(scope: ResourceScope) -> None:
    """The time from exec to the first healthy reply, and from /configure to the end of the first turn."""

    def measure_start_seconds(start_process: Callable[[ResourceScope], Process]) -> float:
        with ResourceScope() as sample_scope:
            start_time = start_process(sample_scope).start_time
            return time.perf_counter() - start_time

    measurements = measure_medians(
        {
            name: partial(measure_start_seconds, start_process)
            for name, start_process in _create_starters(TlsDirectories(scope)).items()
        },
        rounds=15,
    )
    _compare_with_and_without_tls("Start to healthy", measurements, "ms", {"JS SDK": 15})

    model = MockModel(scope, LoadSpec(1))

    def measure_host_first_turn() -> float:
        with ResourceScope() as sample_scope:
            host = Host(sample_scope)
            host.send_request("/healthz")
            start_time = time.perf_counter()
            host.configure(model.provider).run_load(LoadSpec(1))
            return time.perf_counter() - start_time

    def measure_peer_first_turn() -> float:
        with ResourceScope() as sample_scope:
            peer, start_time = CopilotRuntime(sample_scope), time.perf_counter()
            peer.run_turns([peer.create_session(model)], 1)
            return time.perf_counter() - start_time

    measurements = measure_medians(
        {TURNBRIDGE_LABEL: measure_host_first_turn, copilot.RUNTIME_LABEL: measure_peer_first_turn}
    )
    print_comparison("Standby to the end of a first one-delta turn", measurements, "ms")
