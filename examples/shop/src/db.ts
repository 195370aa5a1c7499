// The shop's data, and the edge that keeps a copy of it in this browser.

import { type Db, open } from "foreshore";

import { token } from "./auth";
import { upstreamOf } from "./NetworkSwitch";

export interface Product {
  name: string;
  notes: string;
  pence: number;
  stock: number;
  hue: number;
}

export interface Sale {
  name: string;
  pence: number;
  /** `ISSUER:SUBJECT`, as the core knows the user. */
  seller: string;
  /** Microseconds since 1970. */
  time: number;
}

export type ShopDb = Db<{ products: Product; sales: Sale }>;

export function openShop(issuer: string, subject: string): Promise<ShopDb> {
  return open("shop", {
    url: import.meta.env.VITE_CLUSTER_URL,
    token,
    // With the user named, the edge opens without a token, and so also offline.
    user: { issuer, subject },
    upstreams: upstreamOf(subject),
  });
}

/** Runs plugin/src/lib.rs here at once, and again on the core as soon as that can be reached. */
export function sell(db: ShopDb, product: string) {
  return db.call("shop", "sell", { id: crypto.randomUUID(), product }, { queue: true });
}
