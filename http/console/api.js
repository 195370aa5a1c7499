// Requests to the node that served the page.

const TOKEN = "foreshore-token";

/** How many rows of a long list are fetched at once. */
export const PAGE = 50;

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (text) => sessionStorage.setItem(TOKEN, text.trim()),
  forget: () => sessionStorage.removeItem(TOKEN),
};

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Paths are relative, so that the console also works under a proxy's prefix. */
export async function text(path) {
  const headers = { Authorization: `Bearer ${encodeURIComponent(token.get())}` };
  const response = await fetch(path, { headers }).catch(() => {
    throw new Error("The node does not answer.");
  });
  if (response.ok) return response.text();
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? response.statusText);
}

export async function get(path) {
  return JSON.parse(await text(path));
}

/** Null if the token's grant does not reach that far. */
export async function getIfAllowed(path) {
  try {
    return await get(path);
  } catch (error) {
    if (error.status === 403) return null;
    throw error;
  }
}

/**
 * The text of each item's value, as the node sent it. Parsed and written again, a value could
 * lose digits, or the order of its fields.
 */
export function valueTexts(page) {
  const values = [];
  let [depth, start, previous] = [0, null, ""];
  for (const { 0: part, index } of page.matchAll(/"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]/g)) {
    if (depth === 3 && part === ":" && previous === '"value"') start = index + 1;
    if (depth === 3 && start !== null && (part === "," || part === "}")) {
      values[values.length - 1] = page.slice(start, index);
      start = null;
    }
    if (depth === 2 && part === "{") values.push(null);
    if (part === "{" || part === "[") depth += 1;
    if (part === "}" || part === "]") depth -= 1;
    previous = part;
  }
  return values;
}
