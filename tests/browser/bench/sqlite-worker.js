// SQLite's WebAssembly build on the origin-private file system, which only a worker can use.

import loadSqlite from "@sqlite.org/sqlite-wasm";

let db, select, top;

function rows(statement, parameter) {
  const found = [];
  statement.bind(1, parameter);
  while (statement.step()) found.push([statement.get(0), statement.get(1)]);
  statement.reset();
  return found;
}

const methods = {
  async open() {
    const pool = await (await loadSqlite()).installOpfsSAHPoolVfs({});
    db = new pool.OpfsSAHPoolDb("/products");
    db.exec(`PRAGMA locking_mode = EXCLUSIVE; PRAGMA cache_size = -131072;
      CREATE TABLE IF NOT EXISTS products (id TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID`);
    select = db.prepare("SELECT id, value FROM products WHERE id = ?");
    top = db.prepare(`SELECT id, value FROM products WHERE value ->> 'category' = ?
      ORDER BY value ->> 'price', id LIMIT 20`);
  },
  insert(products) {
    db.transaction(() => {
      const insert = db.prepare("INSERT INTO products VALUES (?, ?)");
      for (const product of products) insert.bind(product).stepReset();
      insert.finalize();
      db.exec("CREATE INDEX by_price ON products (value ->> 'category', value ->> 'price')");
    });
  },
  count: () => db.selectValue("SELECT count(*) FROM products"),
  get: (id) => rows(select, id)[0],
  top: (category) => rows(top, category),
};

self.onmessage = async ({ data: [id, method, argument] }) => {
  try {
    postMessage([id, await methods[method](argument)]);
  } catch (error) {
    postMessage([id, undefined, String(error)]);
  }
};
