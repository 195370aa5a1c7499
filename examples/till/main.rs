//! A till that goes on selling while the line is down. Each sale is a queued call of the plugin
//! beside this file, so the core subtracts every sale of every till exactly once.
//! `examples/README.md` has the commands to try it with.

use std::io::stdin;

use foreshore::{Call, Db, EdgeOptions, Error, ErrorKind, Result};
use futures::TryStreamExt;
use serde_json::json;

const USAGE: &str = "type sell PRODUCT COUNT, stock PRODUCT or sync";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let dir = args.next().ok_or_else(|| Error::invalid("usage: till DIR [TICKET]"))?;
    let mut options = EdgeOptions::new(dir);
    options.ticket = args.next();
    let db = Db::open(options).await?;
    db.ready().await?;

    eprintln!("{USAGE}");
    for line in stdin().lines().map_while(|line| line.ok()) {
        let answer = match Vec::from_iter(line.split_whitespace())[..] {
            ["sell", product, count] => sell(&db, product, count).await,
            ["stock", product] => stock(&db, product).await,
            ["sync"] => settle(&db).await,
            _ => Err(Error::invalid(USAGE)),
        };
        println!("{}", answer.unwrap_or_else(|error| error.to_string()));
    }
    db.close().await;
    Ok(())
}

/// A sale that fails against the till's own figures is refused at once, and never queued.
async fn sell(db: &Db, product: &str, count: &str) -> Result<String> {
    let count: u64 = count.parse().map_err(|_| Error::invalid(USAGE))?;
    let sale = json!({"product": product, "count": count}).to_string();
    let left = db.call(Call::new("till", "sell", sale).queued()).await?.value;
    Ok(format!("sold; {} left, as far as this till knows", String::from_utf8_lossy(&left)))
}

async fn stock(db: &Db, product: &str) -> Result<String> {
    let item = db.get("stock", product, "").await?;
    let item = item.ok_or_else(|| Error::not_found(format!("there is no {product}")))?;
    let note = if item.pending { " (pending)" } else { "" };
    Ok(format!("{}{note}", String::from_utf8_lossy(&item.value)))
}

/// Waits for the core to decide every sale, and reports those that another till got to first.
async fn settle(db: &Db) -> Result<String> {
    db.sync().await?;
    let (mut rejected, mut causes) = (db.rejected(), Vec::new());
    while let Some(sale) = rejected.try_next().await? {
        match sale.cause {
            Some(cause)
                if cause.kind() == ErrorKind::Plugin
                    && cause.message().contains("cannot be sold") =>
            {
                causes.push(format!("oversold: {cause}"));
                db.discard_rejected(Some(sale.entry)).await?;
            }
            // A sale that was refused for any other reason was still made, so it is kept.
            cause => {
                causes.extend(cause.map(|cause| format!("sale {} is held: {cause}", sale.entry)))
            }
        }
    }
    Ok(if causes.is_empty() { "all sales stand".into() } else { causes.join("; ") })
}
