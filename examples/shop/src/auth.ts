// Signing in with OpenID Connect. The session is in sessionStorage, so each window has its own user.

import { type User, UserManager } from "oidc-client-ts";

const auth = new UserManager({
  authority: import.meta.env.VITE_ISSUER,
  client_id: "shop",
  redirect_uri: `${location.origin}/`,
  scope: "openid offline_access",
  prompt: "login consent",
  automaticSilentRenew: false,
});

export const signIn = () => auth.signinRedirect();
export const forgetUser = () => auth.removeUser();

/** Also finishes signing in, if the provider has just sent the user back. */
export async function currentUser(): Promise<User | null> {
  const url = new URL(location.href);
  if (!url.searchParams.has("state")) return auth.getUser();
  history.replaceState(null, "", "/");
  return auth.signinRedirectCallback(url.href);
}

/** The edge calls this when it connects, and again before each token expires. */
export async function token(): Promise<string> {
  let user = await auth.getUser();
  if ((user?.expires_in ?? 0) < 60) user = await auth.signinSilent();
  if (!user) throw new Error("nobody is signed in");
  return user.access_token;
}
