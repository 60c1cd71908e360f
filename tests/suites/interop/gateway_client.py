"""Calls the gateway with the official Python SDK and prints the results. Arguments: agent URL, binding."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass

import httpx
from a2a.client import A2ACardResolver, Client, ClientConfig, create_client
from a2a.helpers import get_artifact_text, new_text_message
from a2a.types import (
    AgentCard,
    CancelTaskRequest,
    ListTasksRequest,
    Role,
    SendMessageRequest,
    StreamResponse,
    TaskState,
)
from a2a.utils.signing import InvalidSignaturesError, create_signature_verifier
from jwt import PyJWK, PyJWKClient


@dataclass
class StreamResult:
    task_id: str = ""
    state: str = ""
    text: str = ""


def send_message(client: Client, text: str, task_id: str | None = None) -> AsyncIterator[StreamResponse]:
    message = new_text_message(text, task_id=task_id, role=Role.ROLE_USER)
    return client.send_message(SendMessageRequest(message=message))


async def read_stream(stream: AsyncIterator[StreamResponse]) -> StreamResult:
    result = StreamResult()
    async for event in stream:
        if event.HasField("task"):
            result.task_id, result.state = event.task.id, TaskState.Name(event.task.status.state)
            result.text = "".join(get_artifact_text(artifact) for artifact in event.task.artifacts)
        elif event.HasField("status_update"):
            result.state = TaskState.Name(event.status_update.status.state)
        else:
            result.text += get_artifact_text(event.artifact_update.artifact)
    return result


def fetch_public_key(key_id: str | None, keys_url: str | None) -> PyJWK:
    assert key_id and keys_url
    return PyJWKClient(keys_url).get_signing_key(key_id)


def is_signed(card: AgentCard) -> bool:
    try:
        create_signature_verifier(fetch_public_key, ["ES256"])(card)
    except InvalidSignaturesError:
        return False
    return True


async def main(url: str, binding: str) -> None:
    async with httpx.AsyncClient(headers={"Authorization": f"Bearer {os.environ['TOKEN']}"}, timeout=120) as http:
        card = await A2ACardResolver(http, url).get_agent_card()
        tampered_card = AgentCard()
        tampered_card.CopyFrom(card)
        tampered_card.description = "Altered."
        assert is_signed(card) and not is_signed(tampered_card)

        client = await create_client(card, ClientConfig(httpx_client=http, supported_protocol_bindings=[binding]))
        streamed_task = await read_stream(send_message(client, "stream"))
        waiting_task = await read_stream(send_message(client, "clean up"))
        approved_task = await read_stream(send_message(client, "approve", waiting_task.task_id))
        pending_task = await read_stream(send_message(client, "clean up"))
        cancelled_task = await client.cancel_task(CancelTaskRequest(id=pending_task.task_id))
        task_list = await client.list_tasks(ListTasksRequest())
    report = {
        "card": card.name,
        "streamed": [streamed_task.state, streamed_task.text],
        "waiting": waiting_task.state,
        "approved": [approved_task.state, approved_task.text],
        "cancelled": TaskState.Name(cancelled_task.status.state),
        "listed": [TaskState.Name(task.status.state) for task in task_list.tasks],
    }
    print(json.dumps(report))


asyncio.run(main(*sys.argv[1:]))
