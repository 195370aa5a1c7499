// A Foreshore function in JavaScript. From this folder, with a node running:
//
//     npm ci
//     npx jco componentize app.js --wit ../../wit/0.1 --world-name function-plugin \
//         --disable all --out stock.wasm
//     foreshore plugin deploy stock stock.wasm --read stock --write stock
//     foreshore call stock sell '{"sku":"tea","count":2}'

import { get, put } from "foreshore:plugin/transaction@0.1.0";

const EMPTY_KEY = new Uint8Array();

/** Takes `count` of a product out of stock, and returns how many are left. */
function sell({ sku, count }) {
  if (!Number.isSafeInteger(count) || count < 1) {
    throw new Error("count must be a whole number above 0");
  }
  const item = get("stock", sku, EMPTY_KEY);
  if (item === undefined) {
    throw new Error("no such product");
  }
  const held = JSON.parse(new TextDecoder().decode(item.value));
  if (count > held) {
    throw new Error(`only ${held} left`);
  }
  const left = held - count;
  const value = new TextEncoder().encode(JSON.stringify(left));
  put({ ns: "stock", id: sku, key: EMPTY_KEY, value, expiry: { tag: "inherit" } });
  return left;
}

const FUNCTIONS = { sell };

export const functions = {
  names: () => Object.keys(FUNCTIONS),

  // Throwing a string here would refuse the deploy.
  checkConfig() {},

  call(name, argument) {
    try {
      return JSON.stringify(FUNCTIONS[name](JSON.parse(argument)) ?? null);
    } catch (error) {
      // A thrown string is the call's error. An Error would trap, and its message be lost.
      throw String(error?.message ?? error);
    }
  },
};
