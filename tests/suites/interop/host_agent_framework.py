"""Streams two turns of one session with Microsoft's Agent Framework. Arguments: the host's A2A URL and its token."""

import asyncio
import json
import sys

import httpx
from a2a.client import A2ACardResolver
from agent_framework_a2a import A2AAgent


async def main(url: str, token: str) -> None:
    async with httpx.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=60) as http:
        card = await A2ACardResolver(http, url).get_agent_card()
        agent = A2AAgent(agent_card=card, http_client=http, supported_protocol_bindings=["HTTP+JSON"])
        session = agent.create_session()
        turns = []
        for task in ["Read the note", "Again"]:
            updates = agent.run(task, stream=True, session=session)
            turns.append([content.text async for update in updates for content in update.contents])
    print(json.dumps(turns))


asyncio.run(main(*sys.argv[1:]))
