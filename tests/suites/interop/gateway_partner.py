"""An agent on the official Python SDK. Argument: its binding. Prints its URL, then serves.

It answers a number with that many events, all kept in one artifact, works on "forever" until it is cancelled, and
answers anything else with an echo.
"""

import asyncio
import socket
import sys

import uvicorn
from a2a.helpers import new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from starlette.applications import Starlette


class EchoExecutor(AgentExecutor):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.message
        task = new_task_from_user_message(context.message)
        await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        text = context.get_user_input()
        if text == "forever":
            await updater.start_work()
            await asyncio.Event().wait()
        chunks = [f"word {index} " for index in range(int(text))] if text.isdigit() else ["The partner heard: ", text]
        for index, chunk in enumerate(chunks):
            await updater.add_artifact([new_text_part(chunk)], artifact_id="answer", append=index > 0)
        await updater.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.task_id and context.context_id
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


listener = socket.create_server(("127.0.0.1", 0))
url = f"http://127.0.0.1:{listener.getsockname()[1]}"
binding = sys.argv[1]
card = AgentCard(
    name="echo",
    description="Echoes.",
    version="1.0.0",
    supported_interfaces=[AgentInterface(url=f"{url}/a2a", protocol_binding=binding, protocol_version="1.0")],
    capabilities=AgentCapabilities(streaming=True),
    default_input_modes=["text/plain"],
    default_output_modes=["text/plain"],
    skills=[AgentSkill(id="echo", name="Echo", description="Echoes.", tags=["echo"])],
)
# `use_copying=False` is this SDK's fastest configuration.
handler = DefaultRequestHandler(EchoExecutor(), InMemoryTaskStore(use_copying=False), card)
is_rpc = binding == "JSONRPC"
routes = create_jsonrpc_routes(handler, "/a2a") if is_rpc else create_rest_routes(handler, path_prefix="/a2a")
print(url, flush=True)
app = Starlette(routes=[*create_agent_card_routes(card), *routes])
uvicorn.Server(uvicorn.Config(app, log_level="warning")).run(sockets=[listener])
