// Lets one computer take each user offline separately. A real application needs none of this.
//
// A user's edge reaches the core through /connect?user=NAME. `DELETE /network?user=NAME` cuts those
// WebSockets and refuses new ones, `PUT` allows them again, and `GET` says whether they are allowed.

const userOf = (request) => new URL(request.url, "http://shop").searchParams.get("user");

/** A Vite plugin. `core` is the URL of the core's HTTP port. */
export function networkSwitch(core) {
  const offline = new Set();
  const userBySocket = new Map();

  function admit(request) {
    const [user, socket] = [userOf(request), request.socket];
    if (offline.has(user)) {
      socket.destroy();
      return false;
    }
    userBySocket.set(socket, user);
    socket.on("close", () => userBySocket.delete(socket));
  }

  function control(request, response) {
    const user = userOf(request);
    if (request.method === "PUT") offline.delete(user);
    if (request.method === "DELETE") offline.add(user);
    for (const [socket, owner] of userBySocket) if (offline.has(owner)) socket.destroy();
    response.end(JSON.stringify(!offline.has(user)));
  }

  const proxy = { "/connect": { target: core, ws: true, rewrite: () => "/v1/connect", bypass: admit } };
  return {
    name: "network-switch",
    config: () => ({ preview: { proxy } }),
    configurePreviewServer: (server) => void server.middlewares.use("/network", control),
  };
}
