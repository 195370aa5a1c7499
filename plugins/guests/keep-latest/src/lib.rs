//! Keeps the greatest keys of each record, which are the latest where keys are times.

use std::num::NonZeroU32;

use foreshore_plugin::{Record, Result};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"an object like {"count":10}"#)]
struct Config {
    count: NonZeroU32,
}

fn keep_latest(record: &Record, Config { count }: Config) -> Result<()> {
    // A further item can only push others out, never bring one back in.
    record.tolerate_puts();
    for item in record.items().reverse().keys_only().skip(count.get() as usize) {
        record.drop(item.key);
    }
    Ok(())
}

foreshore_plugin::policy!(keep_latest);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_greatest_keys_stay() {
        for (count, kept) in [(2, &["b=2", "c=3"][..]), (4, &["a=1", "b=2", "c=3"])] {
            let record = Record::in_memory([("c", "3"), ("a", "1"), ("b", "2")]);
            keep_latest(&record, Config { count: count.try_into().unwrap() }).unwrap();
            assert_eq!(record.compacted(), kept);
        }
    }
}
