// @ts-check
// Calls the gateway with the official JavaScript SDK and prints the results. Arguments: agent URL, binding.

import { randomUUID } from "node:crypto";
import {
  CancelTaskRequest,
  ListTasksRequest,
  SendMessageRequest,
  taskStateToJSON,
  verifyAgentCardSignature,
} from "@a2a-js/sdk";
import { ClientFactory, JsonRpcTransportFactory, RestTransportFactory } from "@a2a-js/sdk/client";

const [url, binding] = process.argv.slice(2);
const transport = binding === "JSONRPC" ? new JsonRpcTransportFactory() : new RestTransportFactory();
// The card's path is resolved against the URL, so its last segment must end with a slash.
const client = await new ClientFactory({ transports: [transport] }).createFromUrl(`${url}/`);
const options = { serviceParameters: { Authorization: `Bearer ${process.env.TOKEN}` } };

/** @param {import("@a2a-js/sdk").TaskStatus | undefined} status */
const getState = (status) => taskStateToJSON(status?.state ?? 0);

/** @param {import("@a2a-js/sdk").Artifact | undefined} artifact */
const getText = (artifact) => artifact?.parts.map(({ content }) => content?.value).join("") ?? "";

/**
 * @param {string} text
 * @param {string} [taskId]
 */
async function sendMessage(text, taskId) {
  const message = { messageId: randomUUID(), role: "ROLE_USER", taskId, parts: [{ text }] };
  const result = { taskId: "", state: "", text: "" };
  for await (const { payload } of client.sendMessageStream(SendMessageRequest.fromJSON({ message }), options)) {
    if (payload?.$case === "task") {
      result.taskId = payload.value.id;
      result.state = getState(payload.value.status);
      result.text = payload.value.artifacts.map(getText).join("");
    } else if (payload?.$case === "statusUpdate") {
      result.state = getState(payload.value.status);
    } else if (payload?.$case === "artifactUpdate") {
      result.text += getText(payload.value.artifact);
    }
  }
  return result;
}

const card = await client.getAgentCard();
// The verifier needs the card as it was sent: from one that the SDK has parsed, it drops the security schemes.
const raw_card = /** @type {typeof card} */ (await (await fetch(`${url}/.well-known/agent-card.json`)).json());
await verifyAgentCardSignature(async (keyId, keysUrl) => {
  const { keys } = /** @type {{keys: {kid: string}[]}} */ (await (await fetch(String(keysUrl))).json());
  return keys.filter(({ kid }) => kid === keyId)[0];
})(raw_card);

const streamed_task = await sendMessage("stream");
const waiting_task = await sendMessage("clean up");
const approved_task = await sendMessage("approve", waiting_task.taskId);
const pending_task = await sendMessage("clean up");
const cancelled_task = await client.cancelTask(CancelTaskRequest.fromJSON({ id: pending_task.taskId }), options);
const task_list = await client.listTasks(ListTasksRequest.fromJSON({}), options);
const report = {
  card: card.name,
  streamed: [streamed_task.state, streamed_task.text],
  waiting: waiting_task.state,
  approved: [approved_task.state, approved_task.text],
  cancelled: getState(cancelled_task.status),
  listed: task_list.tasks.map((task) => getState(task.status)),
};
console.log(JSON.stringify(report));
