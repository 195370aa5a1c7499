use foreshore_plugin::{Put, Query, Result, Transaction};
use serde::Deserialize;

#[derive(Deserialize)]
struct Sale {
    sku: String,
    count: u32,
}

/// Takes a sale out of stock, and returns how many are left. After an error, nothing is written.
fn sell(tx: &Transaction, sale: Sale) -> Result<u32> {
    let held = stock(tx, sale.sku.clone())?;
    let left = held.checked_sub(sale.count).ok_or(format!("only {held} left"))?;
    tx.put(Put::json("stock", sale.sku, &left)?);
    Ok(left)
}

/// How many of a product are in stock.
fn stock(tx: &Transaction, sku: String) -> Result<u32> {
    tx.get("stock", &sku).ok_or("no such product")?.json()
}

/// The products that are nearest to selling out. `$` is the whole value, which here is a number.
fn lowest(tx: &Transaction, count: u64) -> Result<Vec<String>> {
    let query = Query::scope("stock", "").order_by("$").limit(count);
    Ok(tx.scan(query).map(|item| item.id).collect())
}

foreshore_plugin::functions!(sell, stock, lowest);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_sells_until_none_are_left() {
        let tx = Transaction::in_memory();
        tx.put(Put::new("stock", "tea", "3"));
        let sale = || Sale { sku: "tea".into(), count: 2 };
        assert_eq!(sell(&tx, sale()).unwrap(), 1);
        assert_eq!(sell(&tx, sale()).unwrap_err().to_string(), "only 1 left");
        tx.put(Put::new("stock", "cake", "2"));
        assert_eq!(lowest(&tx, 2).unwrap(), ["tea", "cake"]);
    }
}
