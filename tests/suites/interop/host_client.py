"""Reads a host's card and streams a turn with the official SDK. Arguments: the host's A2A URL and its token."""

import asyncio
import json
import sys

import httpx
from a2a.client import A2ACardResolver, ClientConfig, create_client
from a2a.types import SendMessageRequest, TaskState
from google.protobuf.json_format import MessageToDict, ParseDict

SETUP_PART = {"mediaType": "application/x-agentweaver-agent-setup+json", "data": {"modelId": "from-setup"}}


async def main(url: str, token: str) -> None:
    async with httpx.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=60) as http:
        card = await A2ACardResolver(http, url).get_agent_card()
        client = await create_client(card, ClientConfig(httpx_client=http, supported_protocol_bindings=["HTTP+JSON"]))
        message = {"messageId": "python", "role": "ROLE_USER", "parts": [SETUP_PART, {"text": "Read the note"}]}
        parts: list[dict[str, object]] = []
        state = ""
        async for frame in client.send_message(ParseDict({"message": message}, SendMessageRequest())):
            parts += [MessageToDict(part) for part in frame.artifact_update.artifact.parts]
            state = TaskState.Name(frame.status_update.status.state)
    print(json.dumps({"card": card.name, "parts": parts, "state": state}))


asyncio.run(main(*sys.argv[1:]))
