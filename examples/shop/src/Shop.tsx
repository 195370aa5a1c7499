import type { OutboxEntry, Status } from "foreshore";
import { useEffect, useState } from "react";

import { forgetUser } from "./auth";
import type { ShopDb } from "./db";
import { reason, sales } from "./format";
import { NetworkSwitch } from "./NetworkSwitch";
import { Sales } from "./Sales";
import { Stock } from "./Stock";

const POLL_MS = 250;

export function Shop({ db, user }: { db: ShopDb; user: string }) {
  const [error, setError] = useState<Error>();
  const [status, setStatus] = useState<Status>();
  const [refused, setRefused] = useState<OutboxEntry[]>([]);

  // These two are not live queries. The edge answers them itself, so it is cheap to keep asking.
  useEffect(() => {
    const timer = setInterval(() => {
      db.status().then(setStatus, setError);
      db.rejected().then(setRefused, setError);
    }, POLL_MS);
    return () => clearInterval(timer);
  }, [db]);

  async function signOut() {
    // This wipes the browser's copy, and so fails while a sale is pending or refused.
    await db.signOut();
    await forgetUser();
    location.reload();
  }

  return (
    <>
      <header className={status?.connected === false ? "offline" : undefined}>
        <h1>Harbour Stores</h1>
        <p role="status">{status ? summary(status) : "Opening"}</p>
        <NetworkSwitch user={user} onError={setError} />
        <p className="user">
          <b>{user}</b> <button onClick={() => signOut().catch(setError)}>Sign out</button>
        </p>
      </header>
      {error && (
        <p role="alert">
          {reason(error.message)} <button onClick={() => setError(undefined)}>Close</button>
        </p>
      )}
      {/* An edge has a position once it has its first copy. */}
      {status?.position ? (
        <main className="shop">
          <Stock db={db} onError={setError} />
          <Sales db={db} refused={refused} onError={setError} />
        </main>
      ) : (
        <main className="empty">Copying the stock. {status?.problem}</main>
      )}
    </>
  );
}

function summary({ connected, pending, rejected }: Status): string {
  const parts = [connected ? "Online" : "Offline"];
  if (pending) parts.push(`${sales(pending)} pending`);
  if (rejected) parts.push(`${sales(rejected)} refused`);
  return parts.join(" · ");
}
