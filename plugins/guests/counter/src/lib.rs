//! Counters that stay exact however many callers add to them at once.

use foreshore_plugin::{Put, Result, Transaction};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"an object like {"ns":"stats","id":"visits","by":1}"#)]
struct Add {
    ns: String,
    id: String,
    by: Option<i64>,
}

/// Adds `by`, or one, to a counter that starts at zero, and returns the sum.
fn add(tx: &Transaction, Add { ns, id, by }: Add) -> Result<i64> {
    let by = by.unwrap_or(1);
    let Some(item) = tx.get(&ns, &id) else {
        tx.put(Put::json(ns, id, &by)?);
        return Ok(by);
    };
    let count: i64 = item.json().map_err(|_| {
        format!("{ns}/{id} is not a counter: its value is not a whole number that fits in 64 bits")
    })?;
    let sum = count
        .checked_add(by)
        .ok_or_else(|| format!("{ns}/{id} is {count}, and adding {by} would overflow 64 bits"))?;
    let mut put = Put::json(ns, id, &sum)?.expiry(item.expiry());
    if let Some(vector) = item.vector {
        put = put.vector(vector);
    }
    tx.put(put);
    Ok(sum)
}

foreshore_plugin::functions!(add);

#[cfg(test)]
mod tests {
    use super::*;

    fn visits(by: Option<i64>) -> Add {
        Add { ns: "stats".into(), id: "visits".into(), by }
    }

    #[test]
    fn it_counts_from_zero_and_by_one_unless_told() {
        let tx = Transaction::in_memory();
        assert_eq!(add(&tx, visits(None)).unwrap(), 1);
        assert_eq!(add(&tx, visits(Some(-5))).unwrap(), -4);
        assert_eq!(tx.get("stats", "visits").unwrap().value, b"-4");
    }

    #[test]
    fn the_vector_survives() {
        let tx = Transaction::in_memory();
        tx.put(Put::new("stats", "visits", "1").vector([0.5]));
        add(&tx, visits(None)).unwrap();
        assert_eq!(tx.get("stats", "visits").unwrap().vector, Some(vec![0.5]));
    }
}
