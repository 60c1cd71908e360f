"""GitHub Copilot's runtime, offline and with the mock model, controlled over JSON-RPC on stdio."""

import json
import uuid
from collections.abc import Callable
from typing import Any

from . import install
from .process import Process, ResourceScope
from .servers import MockModel

RUNTIME_LABEL = "Copilot runtime"
TOOL_NAME = "read_file"


class CopilotRuntime(Process):
    def __init__(self, scope: ResourceScope) -> None:
        program, self._home = install.install_copilot(), str(scope.create_directory())
        env = {"HOME": self._home, "TMPDIR": self._home, "COPILOT_OFFLINE": "true", "COPILOT_AUTO_UPDATE": "false"}
        super().__init__(scope, [program, "--server", "--stdio", "--no-auto-update", "--no-auto-login"], env)
        self._last_id = 0
        self._call_method("ping", {})

    def create_session(self, model: MockModel) -> str:
        """Creates a minimal session: a one-line prompt, one tool without approval, and no discovered settings."""
        schema = {"type": "object", "properties": {"path": {"type": "string"}}}
        tool = {"name": TOOL_NAME, "description": "Read a text file.", "parameters": schema}
        disabled_features = (
            "ConfigDiscovery",
            "FileHooks",
            "Skills",
            "SessionStore",
            "SessionTelemetry",
            "HostGitOperations",
        )
        settings = {
            "sessionId": str(uuid.uuid4()),
            "model": "bench",
            "provider": model.provider | {"wireApi": "completions"},
            "streaming": True,
            "workingDirectory": self._home,
            "systemMessage": {"mode": "replace", "content": "You are an agent."},
            "tools": [tool | {"skipPermission": True, "overridesBuiltInTool": True}],
            "availableTools": ["custom:*"],
            "infiniteSessions": {"enabled": False},
            # Otherwise the model gets a file name instead of a large result.
            "largeOutput": {"enabled": False},
        }
        return str(
            self._call_method("session.create", settings | {f"enable{name}": False for name in disabled_features})[
                "sessionId"
            ]
        )

    def run_turns(self, sessions: list[str], delta_count: int, read_file: Callable[[str], str] = str) -> None:
        """Runs a turn in each session at once, and checks that each streams every delta."""
        # In a burst the runtime repeats events, under their first id.
        deltas_by_session: dict[str, dict[str, str]] = {session: {} for session in sessions}
        for session in sessions:
            self._send_request("session.send", {"sessionId": session, "prompt": "Go."})
        active_sessions = set(sessions)
        while active_sessions:
            params = self._receive_message().get("params", {})
            match params.get("event"):
                case {"type": "assistant.message_delta", "id": id_, "data": data}:
                    deltas_by_session[params["sessionId"]][id_] = data["deltaContent"]
                case {"type": "external_tool.requested", "data": data}:
                    result = {"requestId": data["requestId"], "result": read_file(data["arguments"]["path"])}
                    self._send_request(
                        "session.tools.handlePendingToolCall", {"sessionId": params["sessionId"], **result}
                    )
                case {"type": "session.error", "data": data}:
                    raise RuntimeError(f"{RUNTIME_LABEL}: {data}")
                case {"type": "session.idle"}:
                    active_sessions.discard(params["sessionId"])
        expected = "".join(f"word {number} " for number in range(1, delta_count + 1))
        if any("".join(chunks.values()) != expected for chunks in deltas_by_session.values()):
            raise RuntimeError(f"{RUNTIME_LABEL} lost or reordered deltas")

    def _call_method(self, method: str, params: object) -> Any:
        self._send_request(method, params)
        while "method" in (message := self._receive_message()) or message["id"] != self._last_id:
            pass
        return message["result"]

    def _send_request(self, method: str, params: object) -> None:
        self._last_id += 1
        body = json.dumps({"jsonrpc": "2.0", "id": self._last_id, "method": method, "params": params}).encode()
        self.input.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.input.flush()

    def _receive_message(self) -> Any:
        headers = dict(line.split(": ") for line in iter(self.read_line, ""))
        message = json.loads(self.output.read(int(headers["Content-Length"])))
        if "error" in message:
            raise RuntimeError(f"{RUNTIME_LABEL}: {message['error']}")
        return message
