//! A policy for Foreshore's own tests. Each item's value says what to do, and any other is kept.

use std::hint::black_box;

use foreshore_plugin::{Level, Record, Result, Timestamp, log};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Order {
    Drop,
    /// Drops the item once this many microseconds have passed since it was written.
    DropAfter(Timestamp),
    /// Drops another item.
    DropKey(String),
    Rewrite(String),
    /// Summarises the item into this key, with the value `1`.
    Summarise(String),
    Log(String),
    Fail(String),
    Panic(String),
    Spin,
    Hog,
    /// Begins one pass after another.
    Pace,
}

fn obey(record: &Record, _: ()) -> Result<()> {
    for item in record.items() {
        let Ok(order) = item.json() else { continue };
        match order {
            Order::Drop => record.drop(item.key),
            Order::DropAfter(age) if record.time() >= item.timestamp + age => record.drop(item.key),
            Order::DropAfter(age) => record.look_again_at(item.timestamp + age),
            Order::DropKey(key) => record.drop(key),
            Order::Rewrite(value) => record.rewrite(item.key, value),
            Order::Summarise(key) => record.summarise(&[item.key], key, "1"),
            Order::Log(message) => log(Level::Info, message),
            Order::Fail(message) => return Err(message.into()),
            Order::Panic(message) => panic!("{message}"),
            Order::Spin => loop {
                black_box(());
            },
            Order::Hog => loop {
                black_box(vec![1u8; 1 << 20].leak());
            },
            Order::Pace => loop {
                record.items().next();
            },
        }
    }
    Ok(())
}

foreshore_plugin::policy!(obey);
