import type { OutboxEntry } from "foreshore";
import { useLiveQuery } from "foreshore/react";

import type { ShopDb } from "./db";
import { price, reason, timeOfDay } from "./format";

interface Props {
  db: ShopDb;
  refused: OutboxEntry[];
  onError: (error: Error) => void;
}

/** Everyone's newest sales, with this user's pending ones, under those that the core has refused. */
export function Sales({ db, refused, onError }: Props) {
  const { items, error } = useLiveQuery(db, "sales", { orderBy: "time desc", limit: 8 });

  return (
    <section aria-labelledby="sales">
      <div className="heading">
        <h2 id="sales">Sales</h2>
      </div>
      {error && <p role="alert">{error.message}</p>}
      <ol className="sales">
        {refused.map(({ entry, cause, queuedAt }) => (
          <li key={entry} className="refused">
            <h3>{reason(cause)}</h3>
            <span className="state">Refused</span>
            <small>You, {timeOfDay(queuedAt)}</small>
            <button onClick={() => db.discardRejected(entry).catch(onError)}>Dismiss</button>
          </li>
        ))}
        {items?.map(({ id, pending, value: { name, pence, seller, time } }) => (
          <li key={id} className={pending ? "pending" : undefined}>
            <h3>{name}</h3>
            <span className="state">{pending ? "Pending" : "Committed"}</span>
            <small>
              {seller.replace(/^staff:/, "")}, {timeOfDay(time)}
            </small>
            <small>{price(pence)}</small>
          </li>
        ))}
      </ol>
      {items?.length === 0 && <p className="empty">No sales yet. Switch the network off, and sell something.</p>}
    </section>
  );
}
