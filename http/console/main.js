// Signing in, choosing a page, and keeping it up to date.

import { get, token } from "./api.js";
import { charts, forgetSamples, sample } from "./charts.js";
import { data } from "./data.js";
import { html } from "./dom.js";
import { plugins, rejected } from "./lists.js";
import { fleet, memberControls, members } from "./members.js";
import { topology } from "./topology.js";

const REFRESH_MS = 1000;
/** A frozen node keeps its connections open, so only silence tells that it is down. */
const SILENCE_MS = 3000;

/**
 * A page is drawn again whenever its `stamp` changes. Its `controls` are made once and stay in place,
 * so that they keep their focus and text.
 */
const PAGES = new Map([
  ["#overview", { draw: async (status) => [charts(), fleet(status), await topology(status)], stamp: Date.now }],
  ["#members", { controls: memberControls, draw: members, stamp: Date.now }],
  ["#data", { draw: data, stamp: () => 0 }],
  ["#plugins", { draw: plugins, stamp: Date.now }],
  ["#rejected", { draw: rejected, stamp: (status) => (status.role === "edge" ? status.rejected : Date.now()) }],
]);

const [main, nav, form, node, trouble] = ["main", "nav", "#sign-in", "#node", "#trouble"].map((selector) =>
  document.querySelector(selector),
);

/** Counts changes of page or token, so that an answer that comes after one is dropped. */
let visit = 0;

function complain(message) {
  trouble.textContent = message;
  trouble.hidden = !message;
}

async function keepShowing(page) {
  const own = visit;
  let [drawn, isEdited, wake] = [undefined, false, () => {}];
  const controls = page.controls?.(() => {
    isEdited = true;
    wake();
  });
  const shown = html("div", { class: "page" });
  main.replaceChildren(...(controls ? [controls.element] : []), shown);
  // What was drawn says how things were, and must not pass for how they are.
  const fail = (message) => {
    if (own !== visit) return;
    if (page.draw !== data) [drawn, shown.textContent] = [undefined, ""];
    complain(message);
  };
  while (own === visit) {
    const silence = setTimeout(fail, SILENCE_MS, "The node does not answer.");
    // The charts take a sample each second, and not for each key that is pressed.
    const isTimed = !isEdited;
    isEdited = false;
    try {
      const [status] = await Promise.all([get("v1/status"), isTimed && sample()]);
      const stamp = page.stamp(status);
      const content = stamp === drawn ? null : await page.draw(status, controls);
      if (own !== visit) return;
      if (content) shown.replaceChildren(...[content].flat().filter(Boolean));
      drawn = stamp;
      node.textContent = `${status.name} · ${status.role} · ${status.version}`;
      complain("");
    } catch (error) {
      if (own !== visit) return;
      fail(error.message);
      if (error.status === 401) {
        signOut();
        complain(error.message);
      }
    } finally {
      clearTimeout(silence);
    }
    if (isEdited) continue;
    await new Promise((resolve) => {
      wake = resolve;
      setTimeout(resolve, REFRESH_MS);
    });
  }
}

function route() {
  // A fragment is never sent to a server, and this one does not stay in the history either.
  if (location.hash.startsWith("#token=")) {
    token.set(location.hash.slice("#token=".length));
    history.replaceState(null, "", "#overview");
  }
  visit += 1;
  main.replaceChildren();
  complain("");
  [nav.hidden, form.hidden] = [!token.get(), Boolean(token.get())];
  const name = PAGES.has(location.hash) ? location.hash : "#overview";
  for (const link of nav.querySelectorAll("a")) link.ariaCurrent = link.hash === name ? "page" : null;
  if (token.get()) keepShowing(PAGES.get(name));
}

function signOut() {
  token.forget();
  forgetSamples();
  route();
}

form.onsubmit = (event) => {
  event.preventDefault();
  token.set(form.elements.token.value);
  form.reset();
  route();
};
document.querySelector("#sign-out").onclick = signOut;
window.onhashchange = route;
route();
