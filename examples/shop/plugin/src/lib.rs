//! Selling from stock. The same code runs in the browser, tentatively, and then on the core.

use foreshore_plugin::{Patch, Put, Result, Timestamp, Transaction};
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
struct Order {
    /// A function has no randomness, so the page draws the sale's id.
    id: String,
    product: String,
}

#[derive(Deserialize)]
struct Product {
    name: String,
    pence: u32,
    stock: u32,
}

#[derive(Serialize)]
struct Sale {
    name: String,
    pence: u32,
    seller: String,
    time: Timestamp,
}

/// Takes one from the stock and records the sale, or does neither.
fn sell(tx: &Transaction, Order { id, product }: Order) -> Result<()> {
    let Product { name, pence, stock } =
        tx.get("products", &product).ok_or_else(|| format!("there is no {product}"))?.json()?;
    if stock == 0 {
        return Err(format!("{name} is sold out").into());
    }
    if tx.get("sales", &id).is_some() {
        return Err(format!("there is already a sale {id}").into());
    }
    tx.patch(Patch::new("products", product).add("stock", -1));
    tx.put(Put::json("sales", id, &Sale { name, pence, seller: tx.caller(), time: tx.time() })?);
    Ok(())
}

foreshore_plugin::functions!(sell);
