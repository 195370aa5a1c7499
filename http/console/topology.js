// The cores, and beneath each the relays and edges that it feeds. Of a large fleet, only the worst.

import { getIfAllowed, PAGE } from "./api.js";
import { card, count, html, note, seconds } from "./dom.js";

/** The lags, in seconds, from which an edge shows as behind and as away. */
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

/** `byLag` has the worst first. Level edges go by name, so that they do not change places by chance. */
function tree(cores, byLag) {
  const isLevel = (edge) => edge.state === "level";
  const level = byLag.filter(isLevel).sort((a, b) => (a.name < b.name ? -1 : 1));
  const edges = [...byLag.filter((edge) => !isLevel(edge)), ...level];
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
  for (const edge of adrift) {
    const detail = edge.upstream_name && `fed by ${edge.upstream_name}`;
    if (!shown.has(edge.name)) roots.push(edgeBranch({ ...edge, detail }));
  }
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
  const worst = `v1/members?role=edge&order=lag&limit=${PAGE}&timeout=1s`;
  const listed = await getIfAllowed(worst).catch((error) => ({ error }));
  const more = listed?.next && note(`These are the ${PAGE} edges with the worst lag. The Members page has all.`);
  const lacking = listed?.error && note(`The edges cannot be listed: ${listed.error.message}`);
  return card("Topology", tree(cores.cores, listed?.members ?? []), lacking, more);
}
