//! Selling from stock. The same code runs on the till, tentatively, and then on the core.

use foreshore_plugin::{Put, Result, Transaction};
use serde::Deserialize;

#[derive(Deserialize)]
struct Sale {
    product: String,
    count: u64,
}

/// Returns how many are left.
fn sell(tx: &Transaction, Sale { product, count }: Sale) -> Result<u64> {
    let stock: u64 =
        tx.get("stock", &product).ok_or_else(|| format!("there is no {product}"))?.json()?;
    let left = stock
        .checked_sub(count)
        .ok_or_else(|| format!("only {stock} {product} left, so {count} cannot be sold"))?;
    tx.put(Put::json("stock", product, &left)?);
    Ok(left)
}

foreshore_plugin::functions!(sell);
