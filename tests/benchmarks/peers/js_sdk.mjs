// @ts-check
// A server on the official JS SDK. With `append` it keeps every event in the task, and otherwise only the last.

import { setTimeout } from "node:timers/promises";
import { AgentCard, Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent } from "@a2a-js/sdk";
import { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } from "@a2a-js/sdk/server";
import { UserBuilder, restHandler } from "@a2a-js/sdk/server/express";
import express from "express";

const storesAllEvents = process.argv[2] === "append";

/** @type {import("@a2a-js/sdk/server").AgentExecutor} */
const executor = {
  async execute({ taskId, contextId, userMessage }, bus) {
    const [deltas = 0, gapMs = 0] = String(userMessage.parts[0]?.content?.value).split(" ").map(Number);
    bus.publish(AgentEvent.task(Task.fromJSON({ id: taskId, contextId, status: { state: "TASK_STATE_WORKING" } })));
    for (let sequence = 1; sequence <= deltas; sequence++) {
      if (gapMs) await setTimeout(gapMs);
      const data = { sequence, type: "agent.message.delta", payload: { delta: `word ${sequence} ` } };
      const artifact = { artifactId: "events", parts: [{ data, mediaType: "application/x-agentweaver-run-event+json" }] };
      const append = storesAllEvents && sequence > 1;
      bus.publish(AgentEvent.artifactUpdate(TaskArtifactUpdateEvent.fromJSON({ taskId, contextId, artifact, append })));
    }
    const status = { state: "TASK_STATE_COMPLETED" };
    bus.publish(AgentEvent.statusUpdate(TaskStatusUpdateEvent.fromJSON({ taskId, contextId, status })));
    bus.finished();
  },
  async cancelTask() {
    throw new Error("the benchmarks cancel nothing");
  },
};

const card = AgentCard.fromJSON({
  name: "peer",
  capabilities: { streaming: true },
  supportedInterfaces: [{ url: "http://127.0.0.1", protocolBinding: "HTTP+JSON", protocolVersion: "1.0" }],
});
const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), executor);
const server = express()
  .get("/healthz", (_, response) => void response.send("ok"))
  .use(restHandler({ requestHandler, userBuilder: UserBuilder.noAuthentication }))
  .listen(0, "127.0.0.1", () => {
    const { port } = /** @type {import("node:net").AddressInfo} */ (server.address());
    console.log(`listening on http://127.0.0.1:${port}`);
  });
