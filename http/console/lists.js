// Plugins, and the writes that the core refused.

import { get, getIfAllowed, PAGE } from "./api.js";
import { card, count, html, moment, note, row, seconds, stored, table } from "./dom.js";

const FOR_ADMINISTRATORS = "This takes an administrator's token.";

export async function plugins() {
  const { plugins } = await get("v1/plugins");
  if (plugins.length === 0) return card("Plugins", note("There is no plugin that this token may call."));
  const list = (names) => (names.length > 0 ? stored(names.join(", ")) : null);
  const rows = plugins.map((plugin) => [
    stored(plugin.name),
    plugin.kind,
    list(plugin.functions),
    list(plugin.read),
    list(plugin.write),
    plugin.calls === null ? null : count(plugin.calls),
    plugin.errors === null ? null : count(plugin.errors),
    plugin.calls ? seconds(plugin.seconds / plugin.calls) : null,
    stored(plugin.hash.slice(0, 12)),
    moment(plugin.deployed_at),
  ]);
  const headings = ["Name", "Kind", "Functions", "Reads", "Writes", "Calls", "Errors", "Mean", "Hash", "Deployed"];
  return card("Plugins", table(headings, rows), note("The counts are this node's, since it started."));
}

function describe({ plugin, function: name, ops }) {
  if (plugin) return `call ${plugin} ${name}`;
  const line = (op) => [op.op, op.ns, op.id, op.key, op.value].filter(Boolean).join(" ");
  return ops.map(line).join("\n");
}

async function rejectedHere() {
  const first = await getIfAllowed("v1/outbox?rejected");
  if (!first) return [note(FOR_ADMINISTRATORS)];
  if (first.entries.length === 0) return [note("The core has refused none of this edge's writes.")];
  const entries = table(["Entry", "Queued", "By", "What", "Cause"], []);
  const more = html("button", { type: "button" }, "More");
  const add = (page) => {
    const cells = (it) => [it.entry, moment(it.queued_at), stored(it.author), stored(describe(it)), stored(it.cause)];
    entries.tBodies[0].append(...page.entries.map(cells).map(row));
    return page.entries.at(-1)?.entry;
  };
  let last = add(first);
  const { rejected } = await get("v1/status");
  more.hidden = first.entries.length >= rejected;
  more.onclick = async () => {
    last = add(await get(`v1/outbox?rejected&after=${last}`));
    more.hidden = last === undefined || entries.tBodies[0].rows.length >= rejected;
  };
  return [entries, more, note("On this edge, “foreshore outbox retry” queues them again, and “discard” forgets them.")];
}

async function rejectedOnEdges() {
  // An edge that has never reported may hold any number.
  const list = (filter) => getIfAllowed(`v1/members?${filter}&limit=${PAGE}`);
  const lists = await Promise.all(["rejected", "state=unknown"].map(list));
  if (lists.includes(null)) return [note(FOR_ADMINISTRATORS)];
  const edges = lists.flatMap((listed) => listed.members);
  if (edges.length === 0) return [note("No edge reports a rejected write.")];
  const seen = (edge) => (edge.last_seen === null ? "never" : moment(edge.last_seen));
  const rows = edges.map((edge) => [stored(edge.name), edge.rejected ?? "unknown", edge.pending, seen(edge)]);
  const where = "Each edge keeps its own. Its console lists them, as does “foreshore outbox rejected”.";
  const more = lists.some((listed) => listed.next) && note("There are more. The Members page lists them all.");
  return [table(["Edge", "Rejected", "Pending", "Last seen"], rows), more, note(where)];
}

export async function rejected(status) {
  return card("Rejected writes", await (status.role === "edge" ? rejectedHere() : rejectedOnEdges()));
}
