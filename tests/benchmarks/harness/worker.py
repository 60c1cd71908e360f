"""The worker's side: the proxy as a library, and the command line."""

from functools import partial

from . import install, servers
from .process import ProcessResult, ResourceScope, run_process
from .servers import API_KEY, Host, LoadSpec, MockModel, Server, TlsDirectories
from .table import TURNBRIDGE_LABEL, Comparison, measure_medians, print_comparison

BURST_LOAD = LoadSpec(100_000, turns=3)
SDK_LABEL = "a2a-client-lf"


def _run_worker(hosts: list[Host], load: LoadSpec) -> ProcessResult:
    """Runs `load` against each of `hosts` from one worker process, whose output is its peak RSS in kB."""
    tls_flags = [f"--tls-dir={directories.worker}"] if (directories := hosts[0].tls) else []
    return run_process(
        [install.build_release("examples/bench-worker"), *load.to_flags(), *tls_flags, *(host.url for host in hosts)]
    )


def measure_proxy(scope: ResourceScope) -> None:
    """The proxy: CPU per event."""
    host, floor = servers.start_bridge(scope), Server(scope, servers.build_floor_command())
    # The proxy reads only a Turnbridge host. The SDK reads both servers, and the goal uses its lower CPU time.
    cpu_seconds = measure_medians(
        {
            TURNBRIDGE_LABEL: lambda: _run_worker([host], BURST_LOAD).cpu_seconds,
            f"{SDK_LABEL}, from our host": lambda: host.run_load(BURST_LOAD, "sdk").cpu_seconds,
            f"{SDK_LABEL}, from the floor": lambda: floor.run_load(BURST_LOAD, "sdk").cpu_seconds,
            "eventsource-stream and borrowed structs, from the floor": lambda: (
                floor.run_load(BURST_LOAD, "eventsource").cpu_seconds
            ),
        }
    )
    fastest_peer = min((name for name in cpu_seconds if SDK_LABEL in name), key=lambda name: cpu_seconds[name])
    cpu_seconds_per_event = {name: seconds / BURST_LOAD.total_deltas for name, seconds in cpu_seconds.items()}
    print_comparison("Proxy, burst: CPU per event", cpu_seconds_per_event, "us", below={fastest_peer: 4})


def measure_tls(scope: ResourceScope) -> None:
    """What mutual TLS adds, to the bridge and the proxy together."""
    hosts = {
        TURNBRIDGE_LABEL: servers.start_bridge(scope, TlsDirectories(scope)),
        "without TLS": servers.start_bridge(scope),
    }

    def measure_total_cpu(host: Host, load: LoadSpec) -> float:
        initial_cpu_seconds = host.read_cpu_seconds()
        return (
            _run_worker([host], load).cpu_seconds + host.read_cpu_seconds() - initial_cpu_seconds
        ) / load.total_deltas

    for label, load in {
        "burst: CPU per event": BURST_LOAD,
        "events 20 ms apart: CPU per event": LoadSpec(100, gap_ms=20, streams=32),
        "one-event turns: CPU per turn": LoadSpec(1, streams=32, turns=200),
    }.items():
        cpu_seconds = measure_medians(
            {name: partial(measure_total_cpu, host, load) for name, host in hosts.items()}, rounds=3
        )
        print_comparison(f"Bridge and proxy over mutual TLS, {label}", cpu_seconds, "us")


def measure_open_turns(scope: ResourceScope) -> None:
    """One worker with 100, 1,000 and 10,000 turns open at once, over mutual TLS."""
    tls, load = TlsDirectories(scope), LoadSpec(50, gap_ms=200, streams=50)
    hosts = [servers.start_bridge(scope, tls) for _ in range(10_000 // load.streams)]
    results = {
        turn_count: _run_worker(hosts[: turn_count // load.streams], load) for turn_count in (100, 1_000, 10_000)
    }
    cpu_seconds = {turn_count: result.cpu_seconds / turn_count / load.deltas for turn_count, result in results.items()}
    peak_rss_megabytes = {turn_count: int(result.output) / 1024 for turn_count, result in results.items()}
    for turn_count in 1_000, 10_000:
        label = f"One worker, {turn_count:,} open turns, mutual TLS"
        Comparison(f"{label}: CPU per event", cpu_seconds[turn_count], "us").print_peer_row(
            "100 turns", cpu_seconds[100]
        )
        Comparison("The same: peak RSS", peak_rss_megabytes[turn_count], "MB").print_peer_row(
            "100 turns", peak_rss_megabytes[100]
        )


def measure_cli(scope: ResourceScope) -> None:
    """`worker-proxy run --json`, with its local host: a short task, and a long answer."""
    program, env = (
        install.build_release("worker-proxy"),
        {"OPENAI_API_KEY": API_KEY, "HOME": str(scope.create_directory())},
    )
    workspace = scope.create_directory()

    def run_task(model: MockModel, deltas: int, *flags: str) -> float:
        provider = ["--provider=openai", f"--base-url={model.provider['baseUrl']}", "--model=bench"]
        result = run_process([program, "run", "--json", *provider, *flags, "Go."], env, workspace)
        if result.output.count(b'"agent.message.delta"') != deltas:
            raise RuntimeError("the command line lost deltas")
        return result.seconds

    delta_counts = (1, 10_000, 100_000)
    seconds = measure_medians(
        {deltas: partial(run_task, MockModel(scope, LoadSpec(deltas)), deltas, "--in-place") for deltas in delta_counts}
    )
    for deltas, duration in seconds.items():
        Comparison(
            f"`worker-proxy run --json --in-place`, start to exit, deltas: {deltas:,}", duration, "ms"
        ).print_single_row()
    model = MockModel(scope, LoadSpec(1))
    seconds_by_mode = measure_medians(
        {TURNBRIDGE_LABEL: partial(run_task, model, 1), "in place": partial(run_task, model, 1, "--in-place")}
    )
    print_comparison("The same on a copy, which is the default, deltas: 1", seconds_by_mode, "ms")
