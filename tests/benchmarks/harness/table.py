"""Interleaved sampling, and the rows that compare them."""

import statistics
from collections.abc import Callable, Mapping
from typing import TypeVar

DEFAULT_ROUND_COUNT = 5
TURNBRIDGE_LABEL = "Turnbridge"
TABLE_HEADER = "| Path | Turnbridge | Beside | Ratio | Goal |\n|---|---|---|---|---|"
_UNITS_PER_SECOND = {"ns": 1e9, "us": 1e6, "ms": 1e3}

SamplerKey = TypeVar("SamplerKey")


def measure_medians(
    samplers: Mapping[SamplerKey, Callable[[], float]], rounds: int = DEFAULT_ROUND_COUNT
) -> dict[SamplerKey, float]:
    """Interleaves `samplers`, so that machine load affects all equally. The first round is a discarded warm-up."""
    samples = [{name: sample() for name, sample in samplers.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(round_[name] for round_ in samples[1:]) for name in samplers}


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


class Comparison:
    """Turnbridge's measurement for one `label`. Times are given in seconds, and lower is always better."""

    def __init__(self, label: str, value: float, unit: str) -> None:
        self._label, self._value, self._unit = label, value, unit
        self._is_first_row = True

    def print_peer_row(
        self, name: str, peer_value: float, *, below: float | None = None, within: float | None = None
    ) -> None:
        """Prints a row. The optional goal is at most `peer_value / below`, or at most `peer_value * within`."""
        goal = ""
        if below:
            goal = f"{below:g}x below: {'met' if self._value * below <= peer_value else '**missed**'}"
        elif within:
            goal = f"within {within:g}x: {'met' if self._value <= peer_value * within else '**missed**'}"
        is_below = 0 < self._value < peer_value and not within
        ratio = f"{_format_number(peer_value / self._value)}x below" if is_below else f"{self._value / peer_value:.2f}x"
        self._print_row(f"{name}: {self._format_value(peer_value)}", ratio, goal)

    def print_peer_rows(self, measurements: Mapping[str, float], **goals: Mapping[str, float]) -> None:
        """Prints a row for each peer. `below` and `within` hold the goals by name."""
        for name, peer_value in measurements.items():
            if name != TURNBRIDGE_LABEL:
                self.print_peer_row(
                    name,
                    peer_value,
                    **{kind: goals_by_peer[name] for kind, goals_by_peer in goals.items() if name in goals_by_peer},
                )

    def print_single_row(self) -> None:
        self._print_row("", "", "")

    def _format_value(self, value: float) -> str:
        return f"{_format_number(value * _UNITS_PER_SECOND.get(self._unit, 1))} {self._unit}"

    def _print_row(self, *cells: str) -> None:
        leading_cells = (self._label, self._format_value(self._value)) if self._is_first_row else ("", "")
        self._is_first_row = False
        print("|", " | ".join((*leading_cells, *cells)), "|", flush=True)


def print_comparison(label: str, measurements: Mapping[str, float], unit: str, **goals: Mapping[str, float]) -> None:
    Comparison(label, measurements[TURNBRIDGE_LABEL], unit).print_peer_rows(measurements, **goals)
