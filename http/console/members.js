// The fleet in figures, and the members a page at a time. The core searches, filters and sorts.

import { getIfAllowed, PAGE } from "./api.js";
import { card, html, moment, note, seconds, stored, table } from "./dom.js";

/** The text of each option, and the parameters that it stands for. */
const CHOICES = {
  Role: { Any: "", Edge: "role=edge", Client: "role=client", Core: "role=core", Admin: "role=admin" },
  Only: {
    All: "",
    Connected: "connected",
    "Not connected": "connected=false",
    Level: "state=level",
    Behind: "state=behind",
    Silent: "state=silent",
    Unknown: "state=unknown",
    "With a problem": "problem",
    "With rejected writes": "rejected",
  },
  Order: { "Worst lag first": "order=lag", "By name": "order=name" },
};

/** Null unless a core has told an administrator of some edges. */
export function fleet({ fleet }) {
  if (!fleet?.edges) return null;
  const figure = (name, text, isBad) => html("div", {}, html("dt", {}, name), html("dd", { class: isBad ? "bad" : "" }, text));
  const number = (name, value, isBad = value > 0) => figure(name, value.toLocaleString("en"), isBad);
  const figures = [
    number("Edges", fleet.edges, false),
    number("Connected", fleet.connected, false),
    number("Behind", fleet.behind),
    number("Silent", fleet.silent),
    number("Unknown", fleet.unknown),
    number("With a problem", fleet.with_problem),
    number("With rejected writes", fleet.with_rejected),
    figure("Worst known lag", fleet.worst_lag === null ? "–" : seconds(fleet.worst_lag)),
  ];
  return card("Fleet", html("dl", { class: "figures" }, figures));
}

/** The form that chooses what is listed. It calls `onChange` when that changes. */
export function memberControls(onChange) {
  const search = html("input", { type: "search", autocomplete: "off" });
  const grant = html("input", { autocomplete: "off" });
  const selects = Object.entries(CHOICES).map(([name, options]) =>
    html("select", { name }, Object.entries(options).map(([text, value]) => html("option", { value }, text))),
  );
  const [previous, next] = ["Previous", "Next"].map((text) => html("button", { type: "button", disabled: "" }, text));
  const element = html(
    "form",
    { class: "card query" },
    html("label", { class: "wide" }, "Name contains", search),
    html("label", {}, "Shared grant", grant),
    selects.map((select) => html("label", {}, select.name, select)),
    previous,
    next,
  );
  // The tokens that led to the page that is shown, and that of the page after it.
  let [tokens, nextToken] = [[], null];
  const goTo = (path) => {
    [tokens, nextToken] = [path, null];
    onChange();
  };
  element.onsubmit = (event) => event.preventDefault();
  element.oninput = () => goTo([]);
  previous.onclick = () => goTo(tokens.slice(0, -1));
  next.onclick = () => nextToken && goTo([...tokens, nextToken]);

  const load = async () => {
    const [query, path] = [new URLSearchParams(selects.map((select) => select.value).join("&")), tokens];
    query.set("limit", PAGE);
    for (const [name, { value }] of Object.entries({ search, grant })) {
      if (value.trim()) query.set(name, value.trim());
    }
    if (path.length > 0) query.set("resume", path.at(-1));
    const page = await getIfAllowed(`v1/members?${query}`).catch((error) => {
      // The leader has forgotten the order that these pages were in.
      if (error.status === 404 && path.length > 0) goTo([]);
      throw error;
    });
    if (path === tokens) {
      nextToken = page?.next;
      [previous.disabled, next.disabled] = [path.length === 0, !nextToken];
    }
    return page;
  };
  return { element, load };
}

const HEADINGS = [
  "Name", "Role", "State", "Lag", "Last seen", "Shared grant", "Upstream", "Version", "Pending", "Rejected", "Expires",
  "Problem",
];

function cells(member) {
  const text = (text) => (text === null ? null : stored(text));
  const state = member.state ?? (member.connected ? "connected" : null);
  const isBad = member.state !== null && member.state !== "level";
  return [
    stored(member.name),
    member.ephemeral ? `${member.role} (ephemeral)` : member.role,
    state && html("span", { class: isBad ? "bad" : "" }, state),
    member.state && (member.lag === null ? "unknown" : seconds(member.lag)),
    member.last_seen === null ? "never" : moment(member.last_seen),
    text(member.shared_grant),
    text(member.upstream_name),
    text(member.version),
    member.pending,
    member.rejected,
    member.expires_at === null ? (member.bearer ? "never" : null) : moment(member.expires_at),
    text(member.problem),
  ];
}

export async function members(status, controls) {
  const page = status.role === "core" ? await controls.load() : null;
  if (!page) return card("Members", note("The members show on a core, with an administrator's token."));
  const list = page.members.length > 0 ? table(HEADINGS, page.members.map(cells)) : note("No member matches.");
  return [fleet(status), card("Members", list)];
}
