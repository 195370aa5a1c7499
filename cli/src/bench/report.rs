//! The results, as a table or as JSON, and whether they count as a success.

use foreshore::{Error, Result};
use serde_json::{Map, Value, json};

use super::BenchArgs;
use super::site::Site;
use super::tally::{Failure, Outcomes, Tally};
use crate::output;
use crate::table::{Table, or_dash};

const HEADER: [&str; 10] =
    ["WORKLOAD", "OPERATION", "COUNT", "ERRORS", "PER SECOND", "P50", "P95", "P99", "P99.9", "MAX"];
const QUANTILES: [(&str, f64); 5] =
    [("p50_us", 0.5), ("p95_us", 0.95), ("p99_us", 0.99), ("p999_us", 0.999), ("max_us", 1.0)];

pub fn print(tallies: &[Tally], site: &Site, args: &BenchArgs, json: bool) -> Result<()> {
    if json {
        tallies.iter().try_for_each(|tally| output::json(&as_json(tally, site, args)))?;
    } else {
        table(tallies).print()?;
    }
    tallies.iter().for_each(remark);
    Ok(())
}

/// Fails if any operation did. A wrong read outranks what the node owned up to.
pub fn verdict(tallies: &[Tally]) -> Result<()> {
    let failures = tallies.iter().flat_map(|tally| &tally.failures).map(|(failure, _)| failure);
    let Some(worst) = failures.min_by_key(|failure| failure.kind().is_some()) else {
        return Ok(());
    };
    let errors: u64 = tallies.iter().map(Tally::errors).sum();
    let error = match worst {
        Failure::Request(error) => error.clone(),
        Failure::Read(_) => Error::internal(worst.to_string()),
    };
    Err(error.context(format_args!("{errors} of the operations failed")))
}

fn table(tallies: &[Tally]) -> Table {
    let mut table = Table::new(&HEADER);
    for tally in tallies {
        let counts = |name: &str, count: u64, errors: u64| {
            let rate = format!("{:.0}", tally.per_second(count));
            [tally.workload.to_string(), name.into(), count.to_string(), errors.to_string(), rate]
        };
        for (name, outcomes) in &tally.by_operation {
            let latencies = QUANTILES.map(|(_, at)| or_dash(micros(outcomes, at).map(readable)));
            let counts = counts(name, outcomes.latencies.len(), outcomes.errors);
            table.push(counts.into_iter().chain(latencies));
        }
        if tally.by_operation.len() != 1 {
            table.push(counts("all", tally.successes(), tally.errors()));
        }
    }
    table
}

/// What a reader of the figures has to know.
fn remark(Tally { workload, failures, conflicts, queued, unfinished, .. }: &Tally) {
    if *conflicts > 0 {
        output::note(format_args!("{workload}: {conflicts} retries after a version conflict"));
    }
    if *queued > 0 {
        output::note(format_args!(
            "{workload}: {queued} writes were timed until queued; --wait times them to the core"
        ));
    }
    if *unfinished > 0 {
        output::warn(format_args!(
            "{workload}: {unfinished} operations were due but not done, and are in no latency"
        ));
    }
    for (failure, count) in failures {
        output::warn(format_args!("{workload}: {count} failed like this: {failure}"));
    }
}

fn as_json(tally: &Tally, site: &Site, args: &BenchArgs) -> Value {
    let operations = tally.by_operation.iter().map(|(name, outcomes)| {
        let mut object = json!({"count": outcomes.latencies.len(), "errors": outcomes.errors});
        for (field, at) in QUANTILES {
            object[field] = json!(micros(outcomes, at));
        }
        ((*name).to_owned(), object)
    });
    let failures = tally.failures.iter().map(|(failure, count)| {
        let kind = failure.kind().map_or(json!("wrong_read"), |kind| json!(kind));
        json!({"kind": kind, "count": count, "first": failure.to_string()})
    });
    json!({
        "workload": tally.workload.to_string(),
        "mode": site.mode,
        "records": args.records,
        "value_size": args.value_size,
        "in_flight": args.in_flight,
        "rate": args.rate,
        "seed": args.seed,
        "seconds": tally.elapsed.as_secs_f64(),
        "count": tally.successes(),
        "per_second": tally.per_second(tally.successes()),
        "errors": tally.errors(),
        "conflicts": tally.conflicts,
        "queued": tally.queued,
        "unfinished": tally.unfinished,
        "operations": Map::from_iter(operations),
        "failures": Vec::from_iter(failures),
    })
}

fn micros(Outcomes { latencies, .. }: &Outcomes, quantile: f64) -> Option<f64> {
    (!latencies.is_empty()).then(|| latencies.value_at_quantile(quantile) as f64 / 1e3)
}

fn readable(micros: f64) -> String {
    match micros {
        ..1e3 => format!("{micros:.0}us"),
        ..1e6 => format!("{:.2}ms", micros / 1e3),
        _ => format!("{:.2}s", micros / 1e6),
    }
}
