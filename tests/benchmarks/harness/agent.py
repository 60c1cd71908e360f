"""The whole host, from the model's stream in to A2A out, compared with the Copilot runtime."""

import random
import statistics
import sysconfig
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from . import copilot, install, servers
from .copilot import CopilotRuntime
from .process import Command, ResourceScope, run_process
from .servers import Host, LoadSpec, MockModel, Server
from .table import TURNBRIDGE_LABEL, measure_medians, print_comparison

SINGLE_DELTA_LOAD = LoadSpec(1)


def measure_deltas(scope: ResourceScope) -> None:
    """The whole host: CPU per delta, in a burst and 20 ms apart."""
    peer, sdk = CopilotRuntime(scope), Server(scope, servers.build_sdk_commands()["Rust SDK"])
    sdk_label = "Rust SDK, with no model"

    def measure_peer_cpu(model: MockModel, load: LoadSpec) -> float:
        sessions = [peer.create_session(model) for _ in range(load.streams)]
        initial_cpu_seconds = peer.read_cpu_seconds()
        peer.run_turns(sessions, load.deltas)
        return (peer.read_cpu_seconds() - initial_cpu_seconds) / load.total_deltas

    def measure_load(load: LoadSpec, rounds: int) -> dict[str, float]:
        model = MockModel(scope, load)
        sample_host = partial(
            servers.start_host_with_model(scope, model).measure_cpu_per_delta,
            load if load.gap_ms else replace(load, turns=10),
        )
        peers = {
            copilot.RUNTIME_LABEL: partial(measure_peer_cpu, model, load),
            sdk_label: partial(sdk.measure_cpu_per_delta, load),
        }
        return measure_medians({TURNBRIDGE_LABEL: sample_host, **peers}, rounds)

    goals: dict[str, float] = {copilot.RUNTIME_LABEL: 25, sdk_label: 4}
    print_comparison("Whole host, burst of 10,000: CPU per delta", measure_load(LoadSpec(10_000), 5), "us", below=goals)
    print_comparison(
        "Whole host, deltas 20 ms apart: CPU per delta", measure_load(LoadSpec(250, gap_ms=20, streams=8), 3), "us"
    )


def _read_source_text() -> str:
    """Returns the source of Python's standard library, as realistic file content."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(file.read_text(encoding="ascii", errors="ignore") for file in files)


def _create_files(scope: ResourceScope, file_count: int, file_bytes: int) -> Path:
    directory, text, rng = scope.create_directory(), _read_source_text(), random.Random(1)
    for number in range(file_count):
        offset = rng.randrange(len(text) - file_bytes)
        (directory / f"{number}.py").write_text(text[offset : offset + file_bytes])
    return directory


def _get_median_step_seconds(model: MockModel, expected_result: str) -> float:
    seconds, result = model.get_step_report()
    if sorted(result.splitlines()) != sorted(expected_result.splitlines()):
        raise RuntimeError(f"unexpected tool result: {result[:300]!r}")
    return statistics.median(seconds)


def _measure_host_step(host: Host, model: MockModel, expected_result: str) -> float:
    host.run_load(SINGLE_DELTA_LOAD)
    return _get_median_step_seconds(model, expected_result)


def _create_read_samplers(scope: ResourceScope, file_count: int, file_bytes: int) -> dict[str, Callable[[], float]]:
    """Samplers of a turn that reads `count` files. A step lasts from a tool call to the next model request."""
    directory, peer = _create_files(scope, file_count, file_bytes), CopilotRuntime(scope)
    model = MockModel(scope, SINGLE_DELTA_LOAD, file_count, copilot.TOOL_NAME, path="STEP.py")
    host = servers.start_host_with_model(scope, model, directory, f"--max-tool-output={2 * max(file_bytes, 1 << 16)}")
    expected_result = (directory / f"{file_count - 1}.py").read_text()

    def measure_peer_step() -> float:
        peer.run_turns(
            [peer.create_session(model)], SINGLE_DELTA_LOAD.deltas, lambda path: (directory / path).read_text()
        )
        return _get_median_step_seconds(model, expected_result)

    return {
        TURNBRIDGE_LABEL: partial(_measure_host_step, host, model, expected_result),
        copilot.RUNTIME_LABEL: measure_peer_step,
    }


def measure_steps(scope: ResourceScope) -> None:
    """The whole host: tool step latency without the model's time, in short and long turns and with large results."""
    short_turn_samplers = _create_read_samplers(scope, 20, 1_000)
    print_comparison(
        "Tool step, 20 reads of 1 kB: p50",
        measure_medians(short_turn_samplers),
        "ms",
        below={copilot.RUNTIME_LABEL: 10},
    )
    large_file_samplers = _create_read_samplers(scope, 3, 100_000)
    print_comparison("Tool step, 3 reads of 100 kB: p50", measure_medians(large_file_samplers), "ms")
    # The remaining rows omit the peer, which compacts such conversations or does not finish them.
    long_turn_samplers = {
        TURNBRIDGE_LABEL: _create_read_samplers(scope, 500, 1_000)[TURNBRIDGE_LABEL],
        "20 reads": short_turn_samplers[TURNBRIDGE_LABEL],
    }
    print_comparison("Tool step, 500 reads of 1 kB: p50", measure_medians(long_turn_samplers), "ms")
    huge_file_samplers = {
        TURNBRIDGE_LABEL: _create_read_samplers(scope, 3, 1_000_000)[TURNBRIDGE_LABEL],
        "100 kB": large_file_samplers[TURNBRIDGE_LABEL],
    }
    print_comparison("Tool step, 3 reads of 1 MB: p50", measure_medians(huge_file_samplers), "ms")


def _create_repository(scope: ResourceScope, file_count: int) -> Path:
    """A repository of files of 0.2 to 8 kB, twenty to a directory. One in a thousand matches the search."""
    root, text, rng = scope.create_directory(), _read_source_text(), random.Random(2)
    run_process([install.find_program("git"), "init", "--quiet", root])
    (root / ".gitignore").write_text("*.o\n/build/\nnode_modules/\n")
    for number in range(file_count):
        directory = root / f"package{number // 2000}/module{number // 200}/part{number // 20}"
        directory.mkdir(parents=True, exist_ok=True)
        offset = rng.randrange(len(text) - 8_000)
        name, match_line = ("rare", f"\nclass Needle{number}Finder:\n") if number % 1000 == 0 else ("file", "")
        (directory / f"{name}{number}.py").write_text(text[offset : offset + rng.randrange(200, 8_000)] + match_line)
    return root


def _measure_command_seconds(command: Command, directory: Path) -> float:
    return run_process(command, cwd=directory).seconds


def measure_search(scope: ResourceScope) -> None:
    """grep_search and glob compared with ripgrep, in trees of 5,000 and 50,000 files."""
    for file_count in 5_000, 50_000:
        root = _create_repository(scope, file_count)
        for tool, pattern, flags in (
            ("grep_search", r"class Needle\d+Finder", ["--line-number"]),
            ("glob", "rare*.py", ["--files", "--glob"]),
        ):
            ripgrep_command = [install.install_conda_program("rg"), *flags, pattern]
            model = MockModel(scope, SINGLE_DELTA_LOAD, 1, tool, pattern=pattern)
            sample_host = partial(
                _measure_host_step,
                servers.start_host_with_model(scope, model, root),
                model,
                run_process(ripgrep_command, cwd=root).output.decode(),
            )
            seconds = measure_medians(
                {TURNBRIDGE_LABEL: sample_host, "ripgrep": partial(_measure_command_seconds, ripgrep_command, root)}
            )
            print_comparison(f"`{tool}` in {file_count:,} files, as a whole step", seconds, "ms")
