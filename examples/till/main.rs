//! A till that goes on selling while the line is down. Each sale is a queued call of the plugin
//! beside this file, so the core subtracts every sale of every till exactly once.
//! Prices and customers' requests are queued patches, so two tills can change one product at once.
//! A live query keeps the most requested products on show, offline too.
//! `examples/README.md` has the commands to try it with.

use std::io::stdin;

use foreshore::{Call, Db, EdgeOptions, Error, ErrorKind, Item, Patch, Query, Result};
use futures::{TryFutureExt, TryStreamExt};
use serde_json::{Value, json};
use tokio::sync::watch;

const USAGE: &str = "type sell PRODUCT COUNT, stock PRODUCT, price PRODUCT PENCE, \
                     request PRODUCT, show PRODUCT, top or sync";

#[tokio::main]
async fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let dir = args.next().ok_or_else(|| Error::invalid("usage: till DIR [TICKET]"))?;
    let mut options = EdgeOptions::new(dir);
    options.ticket = args.next();
    let db = Db::open(options).await?;
    db.ready().await?;

    eprintln!("{USAGE}");
    let (on_show, top) = watch::channel(String::new());
    let listing = show_most_requested(db.clone(), on_show);
    let showing = tokio::spawn(listing.unwrap_or_else(|error| eprintln!("no list: {error}")));
    for line in stdin().lines().map_while(|line| line.ok()) {
        let answer = match Vec::from_iter(line.split_whitespace())[..] {
            ["sell", product, count] => sell(&db, product, count).await,
            ["stock", product] => show(&db, "stock", product).await,
            ["price", product, pence] => set_price(&db, product, pence).await,
            ["request", product] => count_request(&db, product).await,
            ["show", product] => show(&db, "products", product).await,
            ["top"] => Ok(top.borrow().clone()),
            ["sync"] => settle(&db).await,
            _ => Err(Error::invalid(USAGE)),
        };
        println!("{}", answer.unwrap_or_else(|error| error.to_string()));
    }
    showing.abort();
    db.close().await;
    Ok(())
}

/// Prints the list each time that it changes, whether this till or another has changed it.
async fn show_most_requested(db: Db, on_show: watch::Sender<String>) -> Result<()> {
    let query = Query::scope("products".parse()?).filter("requests > 0".parse()?);
    let mut results = db.live(query.order_by("requests desc".parse()?).limit(3)).await?;
    while let Some(result) = results.try_next().await? {
        let lines = result.items.iter().map(requests_of).collect::<Result<Vec<_>>>()?;
        let list = format!("most requested: [{}]", lines.join(", "));
        eprintln!("{list}");
        on_show.send_replace(list);
    }
    Ok(())
}

fn requests_of(product: &Item) -> Result<String> {
    let note = if product.pending { " (pending)" } else { "" };
    Ok(format!("{} {}{note}", product.id, product.json::<Value>()?["requests"]))
}

/// A sale that fails against the till's own figures is refused at once, and never queued.
async fn sell(db: &Db, product: &str, count: &str) -> Result<String> {
    let count: u64 = count.parse().map_err(|_| Error::invalid(USAGE))?;
    let sale = json!({"product": product, "count": count}).to_string();
    let left = db.call(Call::new("till", "sell", sale).queued()).await?.value;
    Ok(format!("sold; {} left, as far as this till knows", String::from_utf8_lossy(&left)))
}

/// Sets one field, and leaves the others as any till may have changed them.
async fn set_price(db: &Db, product: &str, pence: &str) -> Result<String> {
    let pence: u64 = pence.parse().map_err(|_| Error::invalid(USAGE))?;
    let price = json!({"pence": pence}).to_string();
    db.write(Patch::new("products", product).merge(price).queued()).await?;
    show(db, "products", product).await
}

/// Notes that a customer has asked for a product. Each request at each till counts once.
async fn count_request(db: &Db, product: &str) -> Result<String> {
    db.write(Patch::new("products", product).add("requests", 1).queued()).await?;
    show(db, "products", product).await
}

async fn show(db: &Db, ns: &str, product: &str) -> Result<String> {
    let item = db.get(ns, product, "").await?;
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
            // A sale or a patch that was refused for any other reason was still made, so it is kept.
            cause => {
                causes.extend(cause.map(|cause| format!("entry {} is held: {cause}", sale.entry)))
            }
        }
    }
    Ok(if causes.is_empty() { "all sales stand".into() } else { causes.join("; ") })
}
