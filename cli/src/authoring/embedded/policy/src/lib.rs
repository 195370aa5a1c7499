use foreshore_plugin::{Record, Result};
use serde::Deserialize;

/// What `plugin deploy --config` must give.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    /// The least change in price that is worth keeping.
    step: f64,
}

/// Thins out a price history, whose keys are dates. An item that is not dropped is kept.
fn keep_changes(record: &Record, config: Config) -> Result<()> {
    let mut last_kept: Option<f64> = None;
    for item in record.items() {
        let price: f64 = item.json()?;
        if last_kept.is_some_and(|kept| (price - kept).abs() < config.step) {
            record.drop(&item.key);
        } else {
            last_kept = Some(price);
        }
    }
    Ok(())
}

foreshore_plugin::policy!(keep_changes);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_changes_add_up() {
        let record = Record::in_memory([("day-1", "240"), ("day-2", "243"), ("day-3", "246")]);
        keep_changes(&record, Config { step: 5.0 }).unwrap();
        assert_eq!(record.compacted(), ["day-1=240", "day-3=246"]);
    }
}
