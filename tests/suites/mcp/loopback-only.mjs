// @ts-check
// The reference server listens on every address and has no setting for that. This keeps it on loopback.

import { Server } from "node:net";

const listen = Server.prototype.listen;

Object.assign(Server.prototype, {
  /**
   * @this {Server}
   * @param {string | number} port
   * @param {() => void} [onListening]
   */
  listen(port, onListening) {
    return listen.call(this, { port: Number(port), host: "127.0.0.1" }, onListening);
  },
});
