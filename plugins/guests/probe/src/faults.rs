//! Functions that go wrong, each in its own way.

use std::hint::black_box;

use foreshore_plugin::{Level, Result, Transaction};
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::data::Place;

pub fn fail(_: &Transaction, message: String) -> Result<()> {
    Err(message.into())
}

pub fn panic(_: &Transaction, message: String) -> Result<()> {
    panic!("{message}")
}

pub fn spin(_: &Transaction, _: IgnoredAny) -> Result<()> {
    loop {
        black_box(());
    }
}

pub fn hog(_: &Transaction, _: IgnoredAny) -> Result<()> {
    loop {
        black_box(vec![1u8; 1 << 20].leak());
    }
}

/// Keeps this many bytes for as long as the instance lasts.
pub fn leak(_: &Transaction, bytes: usize) -> Result<()> {
    black_box(vec![1u8; bytes].leak());
    Ok(())
}

pub fn recurse(_: &Transaction, _: IgnoredAny) -> Result<u64> {
    fn descend(depth: u64) -> u64 {
        if black_box(depth) == u64::MAX { 0 } else { black_box(descend(depth + 1)) + 1 }
    }
    Ok(descend(0))
}

/// A result of exactly this many bytes, or of 8 MiB.
pub fn huge(_: &Transaction, bytes: Option<usize>) -> Result<Box<RawValue>> {
    let quotes = 2;
    let text = "x".repeat(bytes.unwrap_or(8 << 20).saturating_sub(quotes));
    Ok(RawValue::from_string(format!("\"{text}\""))?)
}

/// A result of arrays nested this deep.
pub fn nested(_: &Transaction, depth: usize) -> Result<Box<RawValue>> {
    Ok(RawValue::from_string("[".repeat(depth) + &"]".repeat(depth))?)
}

pub fn log(_: &Transaction, message: String) -> Result<()> {
    foreshore_plugin::log(Level::Warn, message);
    Ok(())
}

pub fn log_flood(_: &Transaction, _: IgnoredAny) -> Result<()> {
    loop {
        foreshore_plugin::log(Level::Info, "flood");
    }
}

pub fn read_flood(tx: &Transaction, place: Place) -> Result<()> {
    loop {
        tx.get(&place.ns, &place.id);
    }
}
