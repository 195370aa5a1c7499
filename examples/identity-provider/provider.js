// An OpenID Connect provider to try signing in with. It lets anyone in under any name, with any
// password, so it listens only on loopback.
//
//     node provider.js http://127.0.0.1:9400 [SECONDS THAT A TOKEN LASTS]

import { generateKeyPairSync, randomUUID } from "node:crypto";

import Provider from "oidc-provider";

const [issuer, seconds = "300"] = process.argv.slice(2);
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
const HOUR = 3600;

const provider = new Provider(issuer, {
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  cookies: { keys: [randomUUID()] },
  clients: [
    {
      client_id: "notes-app",
      token_endpoint_auth_method: "none",
      redirect_uris: ["http://127.0.0.1/callback"],
    },
  ],
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub }) }),
  features: {
    // An access token is opaque unless it is for an API. These are JWTs, for the audience `notes`.
    resourceIndicators: {
      defaultResource: () => "urn:example:notes",
      useGrantedResource: () => true,
      getResourceServerInfo: () => ({ audience: "notes", scope: "", accessTokenFormat: "jwt" }),
    },
  },
  ttl: { AccessToken: Number(seconds), IdToken: HOUR, Interaction: HOUR, Session: HOUR, Grant: HOUR },
});

provider.listen(Number(new URL(issuer).port), "127.0.0.1", () => console.log("ready"));
process.on("SIGTERM", () => process.exit());
