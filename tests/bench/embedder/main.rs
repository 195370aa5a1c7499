//! `embedder DIR TICKET NAMESPACE ID` prints the length of an item's value.

#[cfg(not(feature = "client"))]
fn main() {
    println!("{}", std::env::args().count());
}

#[cfg(feature = "client")]
fn main() -> foreshore::Result<()> {
    use foreshore::blocking::Db;

    let args = Vec::from_iter(std::env::args().skip(1));
    let [dir, ticket, ns, id] = &args[..] else {
        return Err(foreshore::Error::invalid("usage: embedder DIR TICKET NAMESPACE ID"));
    };
    #[cfg(feature = "edge")]
    let db = Db::open(foreshore::EdgeOptions::new(dir).ticket(ticket))?;
    #[cfg(not(feature = "edge"))]
    let db = Db::login(ticket, dir, None)?;
    db.ready()?;
    println!("{}", db.get(ns, id, "")?.map_or(0, |item| item.value.len()));
    db.close();
    Ok(())
}
