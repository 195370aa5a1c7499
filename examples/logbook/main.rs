//! A logbook of gauge readings that works with or without a network, because its database is an
//! edge inside the program. `examples/README.md` has the commands to try it with.

use std::io::stdin;

use foreshore::blocking::Db;
use foreshore::{EdgeOptions, Error, Put, Query, Result};

const READINGS: &str = "readings";

fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let dir = args.next().ok_or_else(|| Error::invalid("usage: logbook DIR [TICKET]"))?;
    let mut options = EdgeOptions::new(dir);
    options.ticket = args.next();
    let db = Db::open(options)?;
    // Only the very first start has to wait for the network.
    db.ready()?;

    eprintln!("type GAUGE READING, list or sync");
    for line in stdin().lines().map_while(|line| line.ok()) {
        println!("{}", answer(&db, &line).unwrap_or_else(|error| error.to_string()));
    }
    db.close();
    Ok(())
}

fn answer(db: &Db, line: &str) -> Result<String> {
    match Vec::from_iter(line.split_whitespace())[..] {
        ["list"] => list(db),
        ["sync"] => db.sync().map(|_| "all sent".into()),
        // On the disk when this returns. The edge sends it whenever it can.
        [gauge, reading] => {
            db.write(Put::new(READINGS, gauge, reading.to_owned())).map(|_| "saved".into())
        }
        _ => Err(Error::invalid("type GAUGE READING, list or sync")),
    }
}

fn list(db: &Db) -> Result<String> {
    let lines = db.scan(Query::scope(READINGS.parse()?)).map(|item| {
        let item = item?;
        let note = if item.pending { " (not sent yet)" } else { "" };
        Ok(format!("{} {}{note}", item.id, String::from_utf8_lossy(&item.value)))
    });
    Ok(lines.collect::<Result<Vec<_>>>()?.join(", "))
}
