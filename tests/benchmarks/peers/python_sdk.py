"""A server on the official Python SDK. With `append` it keeps every event in the task, and otherwise only the last."""

import asyncio
import socket
import sys

import uvicorn
from a2a.helpers import new_data_part, new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

APPEND = sys.argv[1:] == ["append"]


class Executor(AgentExecutor):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.message
        deltas, gap_ms = map(int, context.get_user_input().split())
        task = new_task_from_user_message(context.message)
        await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        for sequence in range(1, deltas + 1):
            if gap_ms:
                await asyncio.sleep(gap_ms / 1000)
            event = {"sequence": sequence, "type": "agent.message.delta", "payload": {"delta": f"word {sequence} "}}
            part = new_data_part(event, "application/x-agentweaver-run-event+json")
            await updater.add_artifact([part], artifact_id="events", append=APPEND and sequence > 1)
        await updater.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        raise NotImplementedError("the benchmarks cancel nothing")


card = AgentCard(
    name="peer",
    description="Counts.",
    version="1.0.0",
    supported_interfaces=[AgentInterface(url="http://127.0.0.1", protocol_binding="HTTP+JSON", protocol_version="1.0")],
    capabilities=AgentCapabilities(streaming=True),
    default_input_modes=["text/plain"],
    default_output_modes=["application/json"],
    skills=[AgentSkill(id="count", name="Count", description="Counts.", tags=["count"])],
)
# Without copying, and on uvloop and httptools, this SDK is at its fastest.
handler = DefaultRequestHandler(Executor(), InMemoryTaskStore(use_copying=False), card)
app = Starlette(routes=[Route("/healthz", PlainTextResponse("ok")), *create_rest_routes(handler)])
with socket.create_server(("127.0.0.1", 0)) as listener:
    print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, loop="uvloop", http="httptools", log_level="warning")).run([listener])
