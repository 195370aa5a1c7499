// The data browser: the items of a namespace, a page at a time.

import { get, PAGE, text, valueTexts } from "./api.js";
import { card, html, moment, note, row, stored, table } from "./dom.js";

function cells(item, json, format) {
  const either = (plain, base64) => stored(base64 === undefined ? plain : `base64:${base64}`);
  const value = item.omitted
    ? html("span", { class: "quiet" }, "over 1 MiB")
    : either(format === "json" ? (item.value_text ?? json) : item.value, item.value_base64);
  const marks = [item.pending && "pending", item.vector && `vector of ${item.vector.length}`];
  const badges = marks.filter(Boolean).flatMap((mark) => [" ", html("span", { class: "badge" }, mark)]);
  return [stored(item.id), either(item.key, item.key_base64), [value, ...badges], moment(item.timestamp)];
}

/** Fills `into` with a query's items. A page may be empty and still have a next. */
async function browse({ name, format }, query, into) {
  const [items, footer] = [table(["Id", "Key", "Value", "Written"], []), html("p")];
  into.replaceChildren(items, footer);
  const load = async () => {
    footer.replaceChildren("Reading…");
    let left = PAGE;
    let next;
    do {
      query.set("limit", left);
      const page = await text(`v1/items/${encodeURIComponent(name)}?${query}`);
      const [parsed, values] = [JSON.parse(page), valueTexts(page)];
      items.tBodies[0].append(...parsed.items.map((item, at) => row(cells(item, values[at], format))));
      [left, next] = [left - parsed.items.length, parsed.next];
      query.set("resume", next);
      // The first page with an item has settled it.
      if (parsed.items.length) query.delete("check_fields");
    } while (next && left > 0 && items.isConnected);
    const more = html("button", { type: "button" }, "More");
    more.onclick = attempt;
    footer.replaceChildren(next ? more : items.tBodies[0].rows.length ? "" : "No items.");
  };
  const attempt = () =>
    load().catch((error) => footer.replaceChildren(html("span", { class: "bad" }, error.message)));
  await attempt();
}

export async function data() {
  const { namespaces } = await get("v1/namespaces");
  if (namespaces.length === 0) return card("Data", note("There is no namespace that this token may use."));
  const ns = html("select", { name: "ns" }, namespaces.map(({ name }) => html("option", {}, name)));
  const prefix = html("input", { name: "prefix" });
  const where = html("input", { name: "where", placeholder: "price < 20 and tags contains 'sale'" });
  const form = html(
    "form",
    { class: "query" },
    html("label", {}, "Namespace", ns),
    html("label", {}, "Id starts with", prefix),
    html("label", { class: "wide" }, "Filter", where),
    html("button", {}, "Show"),
  );
  const results = html("div");
  const show = () => {
    const query = new URLSearchParams({ prefix: prefix.value });
    if (where.value.trim()) {
      query.set("where", where.value);
      query.set("check_fields", true);
    }
    browse(namespaces[ns.selectedIndex], query, results);
  };
  ns.onchange = show;
  form.onsubmit = (event) => {
    event.preventDefault();
    show();
  };
  queueMicrotask(show);
  return card("Data", form, results);
}
