//! A program that depends on `foreshore` alone, for `try-installs`.

use foreshore::blocking::Db;
use foreshore::{EdgeOptions, Put, Write};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let db = Db::open(EdgeOptions::new("edge").ticket(std::fs::read_to_string("ticket")?))?;
    db.ready()?;
    db.write(Write::from(Put::new("notes", "greeting", r#""hello""#)).wait())?;
    db.close();
    Ok(())
}
