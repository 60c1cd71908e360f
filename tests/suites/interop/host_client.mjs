// @ts-check
// Reads a host's card and streams a turn with the official SDK. Arguments: the host's A2A URL and its token.
import { Part, SendMessageRequest, taskStateToJSON } from "@a2a-js/sdk";
import { ClientFactory, DefaultAgentCardResolver, RestTransportFactory } from "@a2a-js/sdk/client";

const [url, token] = process.argv.slice(2);

/** @type {typeof fetch} */
const fetchImpl = (input, init) => {
  const headers = new Headers(init?.headers);
  headers.set("Authorization", `Bearer ${token}`);
  return fetch(input, { ...init, headers });
};

const card = await new DefaultAgentCardResolver({ fetchImpl }).resolve(`${url}/`);
const client = await new ClientFactory({ transports: [new RestTransportFactory({ fetchImpl })] }).createFromAgentCard(card);
const setup = { mediaType: "application/x-agentweaver-agent-setup+json", data: { modelId: "from-setup" } };
const message = { messageId: "javascript", role: "ROLE_USER", parts: [setup, { text: "Read the note" }] };

/** @type {unknown[]} */
const parts = [];
let state = "";
for await (const { payload } of client.sendMessageStream(SendMessageRequest.fromJSON({ message }))) {
  if (payload?.$case === "artifactUpdate") {
    parts.push(...(payload.value.artifact?.parts ?? []).map((part) => Part.toJSON(part)));
  } else if (payload?.$case === "statusUpdate" && payload.value.status) {
    state = taskStateToJSON(payload.value.status.state);
  }
}
console.log(JSON.stringify({ card: card.name, parts, state }));
