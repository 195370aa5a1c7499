// An OpenID Connect provider to try signing in with. It lets anyone in under any name, with any
// password, so it listens only on loopback.
//
//     node provider.js http://127.0.0.1:9400 [SECONDS THAT A TOKEN LASTS] [URL OF examples/shop]

import { generateKeyPairSync, randomUUID } from "node:crypto";

import Provider from "oidc-provider";

const [issuer, seconds = "300", shopUrl] = process.argv.slice(2);
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
const DAY = 86_400;

const notes = { client_id: "notes-app", redirect_uris: ["http://127.0.0.1/callback"] };
const shop = {
  client_id: "shop",
  redirect_uris: [shopUrl],
  grant_types: ["authorization_code", "refresh_token"],
};

const provider = new Provider(issuer, {
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  cookies: { keys: [randomUUID()] },
  clients: shopUrl ? [notes, shop] : [notes],
  clientDefaults: { token_endpoint_auth_method: "none" },
  clientBasedCORS: (_, origin, client) => client.redirectUris.includes(`${origin}/`),
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub }) }),
  features: {
    // An access token is opaque unless it is for an API. These are JWTs, for the audience `notes` or `shop`.
    resourceIndicators: {
      defaultResource: (_, client) => `urn:example:${client.clientId === "shop" ? "shop" : "notes"}`,
      useGrantedResource: () => true,
      getResourceServerInfo: (_, urn) => ({ audience: urn.split(":").at(-1), scope: "", accessTokenFormat: "jwt" }),
    },
  },
  ttl: { AccessToken: Number(seconds), IdToken: DAY, RefreshToken: DAY, Interaction: DAY, Session: DAY, Grant: DAY },
});

// The library's forms would fetch a font from another site.
provider.use((context, next) => {
  context.set("Content-Security-Policy", "style-src 'unsafe-inline'");
  return next();
});

provider.listen(Number(new URL(issuer).port), "127.0.0.1", () => console.log("ready"));
process.on("SIGTERM", () => process.exit());
