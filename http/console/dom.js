// Building the page. Text only ever becomes text nodes, so nothing stored can become markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

export function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function card(title, ...children) {
  return html("section", { class: "card" }, html("h2", {}, title), ...children);
}

export function note(text) {
  return html("p", { class: "quiet" }, text);
}

export function row(cells) {
  return html("tr", {}, cells.map((cell) => html("td", {}, cell ?? "–")));
}

export function table(headings, rows) {
  const head = html("tr", {}, headings.map((heading) => html("th", { scope: "col" }, heading)));
  return html("table", {}, html("thead", {}, head), html("tbody", {}, rows.map(row)));
}

const PREVIEW = 160;

/** Users' text, folded away if it is long. */
export function stored(text) {
  if (text.length <= PREVIEW) return html("span", { class: "stored" }, text);
  const start = html("summary", { class: "stored" }, `${text.slice(0, PREVIEW)}…`);
  return html("details", {}, start, html("pre", {}, text));
}

export function moment(micros) {
  const date = new Date(micros / 1000);
  const text = Number.isNaN(date.getTime()) ? String(micros) : date.toISOString();
  return html("time", {}, text.replace("T", " ").replace(/\.\d+Z/, " UTC"));
}

const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });

export function count(number) {
  return rounded.format(number);
}

export function seconds(time) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"], [1e-3, "ms"], [1e-6, "µs"]];
  const [scale, unit] = units.find(([scale]) => time >= scale) ?? [1e-3, "ms"];
  return `${count(time / scale)} ${unit}`;
}
