// The worker's side of the token callback. Every tab has a callback, and any one of them will do.

/** How long a tab has to itself. Two callbacks at once could spend the same refresh token. */
const HEAD_START_MS = 5000;

export type TokenSource = () => Promise<string>;

/**
 * Asks each source in turn, until one gives a token other than `last`. A slow one may still win while
 * the next is asked.
 */
export async function askInTurn(sources: TokenSource[], last: string | undefined): Promise<string> {
  const answers: Promise<string>[] = [];
  const { promise: fresh, resolve } = Promise.withResolvers<string>();
  for (const source of sources) {
    const answer = source();
    answers.push(answer);
    const settled = answer.then(
      (token) => (token === last ? undefined : resolve(token)),
      () => undefined,
    );
    const headStart = new Promise<void>((over) => setTimeout(over, HEAD_START_MS));
    const token = await Promise.race([fresh, settled, headStart]);
    if (token) return token;
  }
  const token = await Promise.race([fresh, Promise.allSettled(answers)]);
  if (typeof token === "string") return token;
  const best = token.find((it) => it.status === "fulfilled") ?? token[0];
  if (best?.status === "fulfilled") return best.value;
  throw best ? best.reason : new Error("no tab is open to give a token");
}
