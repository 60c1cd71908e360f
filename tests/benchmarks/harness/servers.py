"""The servers that are compared, and their load generator."""

import json
import ssl
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any
from urllib.parse import urlsplit

from . import install
from .process import Command, Process, ProcessResult, ResourceScope, run_process

TURN_TOKEN = "t0ken-for-the-benchmarks-0123456789abcdef"
API_KEY = "sk-for-the-benchmarks-0123456789"
FLOOR_LABEL = "axum floor"


@dataclass(frozen=True)
class LoadSpec:
    """`streams` concurrent streams, each with `turns` sequential turns of `deltas` deltas, `gap_ms` apart."""

    deltas: int
    gap_ms: int = 0
    streams: int = 1
    turns: int = 1

    @property
    def total_deltas(self) -> int:
        return self.deltas * self.streams * self.turns

    def to_flags(self) -> list[str]:
        return [f"--{name.replace('_', '-')}={value}" for name, value in vars(self).items()] + [f"--token={TURN_TOKEN}"]


class TlsDirectories:
    """A directory for a host and one for a worker. Each side's certificate is the other's CA."""

    def __init__(self, scope: ResourceScope) -> None:
        self.host, self.worker = scope.create_directory(), scope.create_directory()
        for directory, peer_directory, name in (
            (self.host, self.worker, "agent-host"),
            (self.worker, self.host, "worker"),
        ):
            request_flags = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout tls.key -out tls.crt"
            subject_flags = f"-subj /CN={name} -addext subjectAltName=DNS:{name} -addext basicConstraints=CA:FALSE"
            run_process(
                [install.find_program("openssl"), *request_flags.split(), *subject_flags.split()], cwd=directory
            )
            (peer_directory / "ca.crt").write_bytes((directory / "tls.crt").read_bytes())
        self.context = ssl.create_default_context(cafile=self.worker / "ca.crt")
        self.context.load_cert_chain(self.worker / "tls.crt", self.worker / "tls.key")
        self.context.check_hostname = False


class Server(Process):
    """A process that prints its URL when it listens."""

    tls: TlsDirectories | None = None
    a2a_path = ""

    @cached_property
    def url(self) -> str:
        return self.read_line().split()[-1]

    def send_request(self, path: str, body: object = None, token: str = TURN_TOKEN) -> bytes:
        """Sends a GET, or a POST if `body` is given, on a new connection."""
        address = urlsplit(self.url).netloc
        connection = HTTPSConnection(address, context=self.tls.context) if self.tls else HTTPConnection(address)
        headers = {"Authorization": f"Bearer {token}", "A2A-Version": "1.0", "Content-Type": "application/json"}
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        connection.request(method, path, content, headers)
        reply = connection.getresponse()
        text = reply.read()
        connection.close()
        if reply.status != 200:
            raise RuntimeError(f"{path}: {reply.status} {text!r}")
        return text

    def run_load(self, load: LoadSpec, reader: str = "lines") -> ProcessResult:
        """Runs the load. It fails unless every turn completes with every delta, in order."""
        return run_process(
            [install.build_bench_tools(), "load", self.url + self.a2a_path, *load.to_flags(), f"--reader={reader}"]
        )

    def measure_cpu_per_delta(self, load: LoadSpec) -> float:
        initial_cpu_seconds = self.read_cpu_seconds()
        self.run_load(load)
        return (self.read_cpu_seconds() - initial_cpu_seconds) / load.total_deltas


class MockModel(Server):
    """Calls `tool` `step_count` times, with STEP in `arguments` replaced by the call's index, and then answers."""

    def __init__(
        self, scope: ResourceScope, answer: LoadSpec, step_count: int = 0, tool: str = "", **arguments: object
    ) -> None:
        script_flags = [f"--steps={step_count}", f"--tool={tool}", f"--arguments={json.dumps(arguments)}"]
        super().__init__(scope, [install.build_bench_tools(), "model", *answer.to_flags()[:2], *script_flags])
        self.provider = {"type": "openai", "baseUrl": f"{self.url}/v1", "apiKey": API_KEY}
        self._reports: SimpleQueue[bytes] = SimpleQueue()
        # A report can be larger than the pipe, and the model does not answer until it is written.
        Thread(target=self._collect_reports, daemon=True).start()

    def _collect_reports(self) -> None:
        with suppress(ValueError):  # The scope has closed the pipe.
            for line in self.output:
                self._reports.put(line)

    def get_step_report(self) -> tuple[list[float], str]:
        """For the last turn: the seconds from each call to the next request, and the last call's result."""
        report = json.loads(self._reports.get(timeout=60))
        return report["seconds"], report["result"]


class Host(Server):
    """A host in standby. `flags` override the default flags."""

    a2a_path = "/a2a/agent"

    def __init__(
        self, scope: ResourceScope, *flags: object, program: str = "agent-host", tls: TlsDirectories | None = None
    ) -> None:
        self.tls = tls
        directories = [
            f"--{name}={scope.create_directory()}" for name in ("state-dir", "scratch-root", "workspace-root")
        ]
        tls_flags = [f"--tls-dir={tls.host}"] if tls else []
        super().__init__(
            scope, [install.build_release(program), "--listen=127.0.0.1:0", *directories, *tls_flags, *flags]
        )

    def configure(self, provider: dict[str, str], **extra_fields: Any) -> "Host":
        config = {
            "runId": "bench",
            "turnBearerToken": TURN_TOKEN,
            "byokProviderConfiguration": {"model": "bench", **provider},
        }
        self.send_request("/configure", config | extra_fields)
        return self


def start_bridge(scope: ResourceScope, tls: TlsDirectories | None = None) -> Host:
    """The host with a runtime that emits deltas in process. Auth, journal and redaction are unchanged."""
    host = Host(scope, program="examples/bench-host", tls=tls)
    return host.configure({"type": "openai", "baseUrl": f"{host.url}/never-called", "apiKey": API_KEY})


def start_host_with_model(
    scope: ResourceScope, model: MockModel, workspace: Path | None = None, *flags: object
) -> Host:
    workspace = workspace or scope.create_directory()
    host = Host(scope, f"--workspace-root={workspace.parent}", *flags)
    return host.configure(model.provider, sharedWorkingDirectory=str(workspace))


def build_floor_command() -> Command:
    return [install.build_bench_tools(), "floor"]


def build_sdk_commands(*, keep_events: bool = False) -> dict[str, Command]:
    """Returns the SDK server commands. Without `keep_events`, each event overwrites the last, which is fastest."""
    suffix, mode = (", keeping events", ["append"]) if keep_events else ("", [])
    return {
        f"Rust SDK{suffix}": [install.build_bench_tools(), "sdk-server", *(f"--{flag}" for flag in mode)],
        f"JS SDK{suffix}": [*install.install_js_sdk(), *mode],
        f"Python SDK{suffix}": [*install.install_python_sdk(), *mode],
    }
