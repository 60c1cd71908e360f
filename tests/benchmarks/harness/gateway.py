"""The gateway, as `a2a-gateway dev`: SQLite and local hosts."""

import json
import sqlite3
import time
import uuid
from contextlib import closing
from functools import partial

from . import install
from .process import ResourceScope, run_process
from .servers import API_KEY, LoadSpec, MockModel, Server, TlsDirectories
from .table import TURNBRIDGE_LABEL, Comparison, measure_medians, print_comparison

AGENT_PATH = "/agents/acme/counter"

# Copies the one real task under new ids, each a millisecond older than the last.
COPY_TASK_SQL = """
CREATE TEMP TABLE copies AS
    WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {copies})
    SELECT runs.* FROM runs, numbers;
UPDATE copies SET id = printf('00000000-0000-7000-8000-%012d', rowid), message_id = rowid, context_id = rowid,
    updated_at = updated_at - rowid;
INSERT INTO runs SELECT * FROM copies;
UPDATE tallies SET runs = runs + {copies};
"""


class Gateway(Server):
    def __init__(self, scope: ResourceScope, model: MockModel, tls: TlsDirectories | None = None) -> None:
        program, releases_directory = install.build_release("a2a-gateway"), scope.create_directory()
        self.data_directory, self.tls = scope.create_directory(), tls
        release = {
            "tenant": "acme",
            "name": "counter",
            "version": "1.0.0",
            "status": "Published",
            "description": "Counts.",
            "instructions": "Count.",
            "operations": ["observe"],
            "skills": [{"id": "count", "name": "Count", "description": "Counts.", "tags": ["count"]}],
            "provider": {"type": "openai", "baseUrl": f"{model.url}/v1", "model": "bench", "apiKeyEnv": "MODEL_KEY"},
        }
        (releases_directory / "counter.yaml").write_text(json.dumps(release))
        flags = [
            f"--data={self.data_directory}",
            f"--releases={releases_directory}",
            *([f"--tls-dir={tls.host}"] if tls else []),
        ]
        env = {"MODEL_KEY": API_KEY, "TMPDIR": str(scope.create_directory())}
        super().__init__(scope, [program, "dev", "--listen=127.0.0.1:0", *flags], env)
        self.send_request("/healthz")
        self.token = (
            run_process([program, "token", flags[0], "--tenant=acme", "--subject=bench"]).output.decode().strip()
        )

    def run_task(self, deltas: int) -> float:
        """Streams a task, and returns its duration in seconds."""
        message = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [{"text": "Go."}]}
        start_time = time.perf_counter()
        stream = self.send_request(f"{AGENT_PATH}/message:stream", {"message": message}, self.token)
        seconds = time.perf_counter() - start_time
        if f"word {deltas} ".encode() not in stream or b"TASK_STATE_COMPLETED" not in stream:
            raise RuntimeError(f"the task did not complete: {stream[-500:]!r}")
        return seconds

    def measure_first_page(self, task_count: int) -> float:
        start_time = time.perf_counter()
        page = self.send_request(f"{AGENT_PATH}/tasks?pageSize=50", token=self.token)
        seconds = time.perf_counter() - start_time
        if (len(json.loads(page)["tasks"]), json.loads(page)["totalSize"]) != (50, task_count):
            raise RuntimeError(f"unexpected task list: {page[-500:]!r}")
        return seconds


def measure_listing(scope: ResourceScope) -> None:
    """The gateway: a page of ListTasks among one caller's 1,000 and 100,000 tasks."""
    model = MockModel(scope, LoadSpec(1))
    gateways = {task_count: Gateway(scope, model) for task_count in (1_000, 100_000)}
    for task_count, gateway in gateways.items():
        gateway.run_task(1)
        with closing(sqlite3.connect(gateway.data_directory / "gateway.db")) as database:
            database.executescript(COPY_TASK_SQL.format(copies=task_count - 1))
    seconds = measure_medians(
        {task_count: partial(gateway.measure_first_page, task_count) for task_count, gateway in gateways.items()},
        rounds=21,
    )
    Comparison("Gateway, 50 of 100,000 stored tasks", seconds[100_000], "ms").print_peer_row(
        "50 of 1,000", seconds[1_000]
    )


def measure_tasks(scope: ResourceScope) -> None:
    """The gateway: a streamed task from start to end, with and without TLS."""

    def run_task_on_warm_host(gateway: Gateway, deltas: int) -> float:
        time.sleep(0.1)
        return gateway.run_task(deltas)

    for deltas in 1, 10_000:
        model = MockModel(scope, LoadSpec(deltas))
        gateways = {
            TURNBRIDGE_LABEL: Gateway(scope, model, TlsDirectories(scope)),
            "without TLS": Gateway(scope, model),
        }
        seconds = measure_medians(
            {name: partial(run_task_on_warm_host, gateway, deltas) for name, gateway in gateways.items()}, 11
        )
        print_comparison(f"Gateway over TLS, connect to end of task, deltas: {deltas:,}", seconds, "ms")
