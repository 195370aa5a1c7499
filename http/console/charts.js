// Throughput and latency, from the difference between one reading of /metrics and the next.

import { text } from "./api.js";
import { card, count, html, seconds, svg } from "./dom.js";

/** In seconds. A chart widens to the first of these that holds all its points. */
const SPANS = [30, 60, 120, 300];
const [WIDTH, HEIGHT, LEFT, BOTTOM] = [560, 170, 56, 20];
const READS = ["get", "scan", "search"];
const WRITES = ["write", "call", "delivery"];
const BUCKET = /^foreshore_request_duration_seconds_bucket\{op="(\w+)",le="([^"]+)"\} (\d+)$/gm;

let [points, last] = [[], null];

export function forgetSamples() {
  [points, last] = [[], null];
}

/** For each bound, how many of these requests have taken no longer. */
function histogram(metrics, ops) {
  const counts = new Map();
  for (const [, op, bound, total] of metrics.matchAll(BUCKET)) {
    const le = bound === "+Inf" ? Infinity : Number(bound);
    if (ops.includes(op)) counts.set(le, (counts.get(le) ?? 0) + Number(total));
  }
  return [...counts];
}

/** Null if there were no requests. Times are taken as spread evenly within a bucket. */
function quantile(buckets, share) {
  const rank = buckets.at(-1)[1] * share;
  if (rank === 0) return null;
  const at = buckets.findIndex(([, total]) => total >= rank);
  const [[low, below], [high, within]] = [buckets[at - 1] ?? [0, 0], buckets[at]];
  return high === Infinity ? low : low + ((high - low) * (rank - below)) / (within - below);
}

export async function sample() {
  const metrics = await text("metrics");
  const now = {
    time: performance.now() / 1000,
    commits: Number(/^foreshore_commits_total (\S+)$/m.exec(metrics)?.[1]),
    reads: histogram(metrics, READS),
    writes: histogram(metrics, WRITES),
  };
  const before = last;
  last = now;
  if (!before) return;
  const since = (kind) => now[kind].map(([le, total], at) => [le, total - before[kind][at][1]]);
  const [reads, writes] = [since("reads"), since("writes")];
  // The node has restarted, and counts from zero.
  if ([...reads, ...writes].some(([, total]) => total < 0)) return;
  const rate = (total) => (total >= 0 ? total / (now.time - before.time) : null);
  points.push({
    time: now.time,
    rates: [reads.at(-1)[1], writes.at(-1)[1], now.commits - before.commits].map(rate),
    times: [quantile(reads, 0.99), quantile(writes, 0.99), quantile(writes, 0.5)],
  });
  points = points.filter((point) => point.time > now.time - SPANS.at(-1));
}

/** The least of 1, 2 or 5 times a power of ten that is no less. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 5, 10].find((step) => step * power >= value) * power;
}

function chart(title, field, names, format, least) {
  const end = points.at(-1)?.time ?? 0;
  const span = SPANS.find((span) => span >= end - (points[0]?.time ?? 0));
  const top = ceiling(Math.max(least, ...points.flatMap((point) => point[field])));
  const x = (time) => WIDTH - 2 - ((end - time) / span) * (WIDTH - 2 - LEFT);
  const y = (value) => 8 + (1 - value / top) * (HEIGHT - BOTTOM - 8);
  const grid = [0, top / 2, top].flatMap((value) => [
    svg("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    svg("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ]);
  const lines = names.map((_, series) => {
    const steps = points.map(({ time, [field]: values }, at) => {
      if (values[series] === null) return "";
      const joins = at > 0 && points[at - 1][field][series] !== null;
      return `${joins ? "L" : "M"}${x(time)} ${y(values[series])}h0`;
    });
    return svg("path", { class: `series-${series}`, d: steps.join("") });
  });
  const legend = names.map((name, series) => {
    const value = points.at(-1)?.[field][series];
    return html("span", { class: `series-${series}` }, `${name} ${value == null ? "–" : format(value)}`);
  });
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    grid,
    svg("text", { x: LEFT, y: HEIGHT - 4 }, `${seconds(span)} ago`),
    svg("text", { x: WIDTH, y: HEIGHT - 4, "text-anchor": "end" }, "now"),
    lines,
  );
  return card(title, html("div", { class: "chart" }, html("p", { class: "legend" }, legend), picture));
}

export function charts() {
  return html(
    "div",
    { class: "pair" },
    chart("Throughput", "rates", ["reads", "writes", "commits"], (rate) => `${count(rate)}/s`, 1),
    chart("Latency", "times", ["read p99", "write p99", "write median"], seconds, 1e-4),
  );
}
