import type { Item } from "foreshore";
import { useLiveQuery } from "foreshore/react";
import { useEffect, useState } from "react";

import { type Product, sell, type ShopDb } from "./db";
import { price } from "./format";

const ORDERS = { "Fewest left": "stock, name", Name: "name", Price: "pence, name" };
const FULL_SHELF = 24;

export function Stock({ db, onError }: { db: ShopDb; onError: (error: Error) => void }) {
  const [orderBy, setOrderBy] = useState(ORDERS["Fewest left"]);
  const [text, setText] = useState("");
  const { items, error } = useLiveQuery(db, "products", { orderBy });
  const hits = useSearch(db, text, onError);
  // A search is not live, so it only picks and ranks. The figures come from the live query.
  const shown = items && hits ? hits.flatMap((id) => items.find((item) => item.id === id) ?? []) : items;

  return (
    <section aria-labelledby="stock">
      <div className="heading">
        <h2 id="stock">Stock</h2>
        <input
          type="search"
          aria-label="Search"
          placeholder="Search"
          value={text}
          onChange={(event) => setText(event.target.value)}
        />
        <select aria-label="Order" disabled={!!hits} value={orderBy} onChange={(event) => setOrderBy(event.target.value)}>
          {Object.entries(ORDERS).map(([label, order]) => (
            <option key={order} value={order}>
              {hits ? "Best match" : label}
            </option>
          ))}
        </select>
      </div>
      {error && <p role="alert">{error.message}</p>}
      <ol className="products">
        {shown?.map((item) => (
          <Row key={item.id} item={item} onSell={() => sell(db, item.id).catch(onError)} />
        ))}
      </ol>
      {shown?.length === 0 && <p className="empty">Nothing matches “{text}”.</p>}
    </section>
  );
}

function Row({ item, onSell }: { item: Item<Product>; onSell: () => void }) {
  const { name, notes, pence, stock, hue } = item.value;
  return (
    <li className={item.pending ? "pending" : undefined}>
      <span className="tin" aria-hidden style={{ color: `oklch(0.56 0.11 ${hue})` }}>
        {name[0]}
      </span>
      <div>
        <h3>{name}</h3>
        <small>{notes}</small>
      </div>
      <div className="level">
        <b>{stock ? `${stock} left` : "Sold out"}</b> {item.pending && <small>pending</small>}
        <progress aria-hidden max={FULL_SHELF} value={stock} />
      </div>
      <button aria-label={`Sell ${price(pence)} ${name}`} disabled={stock === 0} onClick={onSell}>
        Sell <span>{price(pence)}</span>
      </button>
    </li>
  );
}

/** The ids of the products that match, best first, or undefined while there is no text. */
function useSearch(db: ShopDb, text: string, onError: (error: Error) => void): string[] | undefined {
  const [ids, setIds] = useState<string[]>();
  useEffect(() => {
    if (!text.trim()) return setIds(undefined);
    const stop = new AbortController();
    // The star makes the last word a prefix.
    db.search("products", { text: `${text}*`, signal: stop.signal }).then(
      (hits) => stop.signal.aborted || setIds(hits.map((hit) => hit.id)),
      (error) => stop.signal.aborted || onError(error),
    );
    return () => stop.abort();
  }, [db, text, onError]);
  return ids;
}
