// The cores, and beneath each the relays and edges that it feeds.

import { getIfAllowed } from "./api.js";
import { card, count, html, note, seconds } from "./dom.js";

/** In seconds. An edge reports every two, and one that falls silent shows as lagging. */
const [BEHIND, AWAY] = [1, 10];

function line({ name, kind, health, detail, pending, rejected, problem, lag }) {
  return html(
    "div",
    { class: `member ${health}`, "data-name": name },
    html("strong", { class: "stored" }, name),
    html("span", { class: "badge" }, kind),
    detail && html("span", { class: "quiet" }, detail),
    pending > 0 && html("span", {}, `${count(pending)} pending`),
    rejected > 0 && html("span", { class: "bad" }, `${count(rejected)} rejected`),
    problem && html("span", { class: "bad" }, problem),
    html("span", { class: "lag" }, lag),
  );
}

function follower(node, kind) {
  const isAway = node.lag === null || node.lag > AWAY;
  const health = isAway ? "away" : node.lag > BEHIND || node.problem ? "behind" : "";
  const lag = node.lag === null ? "lag unknown" : `lag ${seconds(node.lag)}`;
  return { ...node, kind, health, lag };
}

function core({ name, standing, address, position, problem }) {
  const [health, lag] = position ? [problem ? "behind" : "", `at ${position}`] : ["away", "no answer"];
  return { name, kind: standing, detail: address, problem, health, lag };
}

function tree(cores, members) {
  const edges = members.filter((member) => member.role === "edge");
  const fedBy = Map.groupBy(edges, (edge) => edge.upstream_name);
  const shown = new Set();
  const branch = (node) => {
    shown.add(node.name);
    const fed = (fedBy.get(node.name) ?? []).filter((edge) => !shown.has(edge.name));
    return html("li", {}, line(node), fed.length > 0 && html("ul", {}, fed.map(edgeBranch)));
  };
  const edgeBranch = (edge) => branch(follower(edge, fedBy.has(edge.name) ? "relay" : "edge"));
  const roots = cores.map(core).map(branch);
  // Those with no upstream, or none that leads to a core. Relays first, to keep their edges.
  const adrift = edges.toSorted((a, b) => fedBy.has(b.name) - fedBy.has(a.name));
  for (const edge of adrift) if (!shown.has(edge.name)) roots.push(edgeBranch(edge));
  return html("ul", { class: "tree" }, roots);
}

export async function topology(status) {
  const cores = status.role === "core" ? await getIfAllowed("v1/cores") : null;
  if (!cores) {
    const detail = status.upstream ? `fed from ${status.upstream}` : null;
    const alone = line({ ...follower(status, status.role), detail });
    return card("Topology", alone, note("The whole cluster shows on a core, with an administrator's token."));
  }
  // The cores can be shown without a leader, which is when they matter most.
  const listed = await getIfAllowed("v1/members?timeout=1s").catch((error) => ({ error }));
  const lacking = listed?.error && note(`The edges cannot be listed: ${listed.error.message}`);
  return card("Topology", tree(cores.cores, listed?.members ?? []), lacking);
}
