// Prints an access token from provider.js. It goes through the authorization code flow with PKCE, as
// an application does, and fills in the forms that the user would see in a browser.
//
//     node token.js http://127.0.0.1:9400 alice

import { createHash, randomBytes } from "node:crypto";

const [issuer, login] = process.argv.slice(2);
const client = { client_id: "notes-app", redirect_uri: "http://127.0.0.1/callback" };
const cookies = new Map();

// Gets a page, or posts a form to it, and returns where the browser is sent next.
async function visit(url, form) {
  const response = await fetch(url, {
    redirect: "manual",
    headers: { cookie: [...cookies.values()].join("; ") },
    ...(form && { method: "POST", body: new URLSearchParams(form) }),
  });
  for (const line of response.headers.getSetCookie()) {
    cookies.set(line.split("=")[0], line.split(";")[0]);
  }
  const [location, page] = [response.headers.get("location"), await response.text()];
  if (!location) throw new Error(`${url} answered ${response.status}: ${page}`);
  return new URL(location, url);
}

const endpoints = await (await fetch(`${issuer}/.well-known/openid-configuration`)).json();
const verifier = randomBytes(32).toString("base64url");
const request = new URLSearchParams({
  ...client,
  response_type: "code",
  scope: "openid",
  code_challenge: createHash("sha256").update(verifier).digest("base64url"),
  code_challenge_method: "S256",
});

let next = await visit(`${endpoints.authorization_endpoint}?${request}`);
for (const form of [{ prompt: "login", login, password: "any" }, { prompt: "consent" }]) {
  next = await visit(await visit(next, form));
}

const code = next.searchParams.get("code");
const body = new URLSearchParams({
  ...client,
  grant_type: "authorization_code",
  code,
  code_verifier: verifier,
});
const answer = await (await fetch(endpoints.token_endpoint, { method: "POST", body })).json();
if (!answer.access_token) throw new Error(`no token: ${answer.error_description}`);
console.log(answer.access_token);
