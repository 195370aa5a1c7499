// The items that both sides hold: products of about 120 bytes, with about 1,000 in each category.

export const ITEMS_A_CATEGORY = 1000;

export const idOf = (n) => `product-${String(n).padStart(8, "0")}`;
export const categoryOf = (n) => `category-${String(n).padStart(4, "0")}`;

/** A number below `end` that looks random, and depends only on `n`. */
export function scatter(n, end) {
  const mixed = Math.imul(n + 1, 0x9e3779b1);
  return (Math.imul(mixed ^ (mixed >>> 15), 0x85ebca6b) >>> 4) % end;
}

export function product(n, count) {
  return {
    name: `product number ${String(n).padStart(7, "0")}`,
    category: categoryOf(scatter(n, count / ITEMS_A_CATEGORY)),
    price: scatter(n + count, 100_000) / 100,
    stock: scatter(n + 2 * count, 500),
    sold: true,
  };
}
