// A Web Lock that a frozen tab cannot keep.
//
// A tab withdraws its request as it freezes, but the browser may have granted it already. The tab then
// holds the lock, and hears nothing of that until it resumes. So whoever wants the lock first takes a
// second, shared one, which shows that it is *awake*. Those who wait steal from a holder that is not.

const LOOK_MS = 1000;

const awakeLockOf = (name: string) => `${name}/awake`;

/** Waits for the lock until `signal` aborts, and holds it during `work`, which is told if it is stolen. */
export async function withLock(
  name: string,
  signal: AbortSignal,
  work: (stolen: AbortSignal) => Promise<void>,
): Promise<void> {
  const [abandoned, stolen] = [new AbortController(), new AbortController()];
  const asleep = Promise.withResolvers<void>();
  let working: Promise<void> | undefined;
  const withdraw = () => {
    if (!working) asleep.resolve();
  };
  const look = async () => {
    if (await isAbandoned(name)) abandoned.abort();
  };
  const looking = setInterval(() => void look().catch(() => {}), LOOK_MS);
  const begin = () => {
    clearInterval(looking);
    signal.throwIfAborted();
    return (working = work(stolen.signal));
  };
  signal.addEventListener("abort", withdraw);
  try {
    await new Promise<void>((granted, refused) => {
      const hold = () => (granted(), asleep.promise);
      navigator.locks.request(awakeLockOf(name), { mode: "shared", signal }, hold).catch(refused);
    });
    const inTurn = navigator.locks.request(name, { signal: AbortSignal.any([signal, abandoned.signal]) }, begin);
    await inTurn.catch((error: unknown) => {
      if (working || !abandoned.signal.aborted) throw error;
      return navigator.locks.request(name, { steal: true }, begin);
    });
  } catch (error) {
    if (!working) throw error;
    // Two tabs can both steal, and the second does so from the first.
    stolen.abort();
    await working;
  } finally {
    clearInterval(looking);
    signal.removeEventListener("abort", withdraw);
    asleep.resolve();
  }
}

async function isAbandoned(name: string): Promise<boolean> {
  const { held = [] } = await navigator.locks.query();
  const holder = held.find((lock) => lock.name === name);
  return !!holder && !held.some((lock) => lock.name === awakeLockOf(name) && lock.clientId === holder.clientId);
}
