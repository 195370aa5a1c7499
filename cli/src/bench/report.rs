//! The results, as a table or as JSON, and whether they count as a success.

use foreshore::{Error, Result};
use serde_json::{Map, Value, json};

use super::args::BenchArgs;
use super::dataset::Dataset;
use super::stats::{Failure, Outcomes, Stats};
use crate::output;
use crate::table::{Table, or_dash};

const HEADER: [&str; 10] =
    ["WORKLOAD", "OPERATION", "COUNT", "ERRORS", "PER SECOND", "P50", "P95", "P99", "P99.9", "MAX"];
const QUANTILES: [(&str, f64); 5] =
    [("p50_us", 0.5), ("p95_us", 0.95), ("p99_us", 0.99), ("p999_us", 0.999), ("max_us", 1.0)];

pub fn print(all_stats: &[Stats], dataset: &Dataset, args: &BenchArgs, json: bool) -> Result<()> {
    if json {
        all_stats.iter().try_for_each(|stats| output::json(&as_json(stats, dataset, args)))?;
    } else {
        table(all_stats).print()?;
    }
    all_stats.iter().for_each(print_notes);
    Ok(())
}

/// Fails if any operation did. A wrong read takes precedence over errors that the node reported.
pub fn check_success(all_stats: &[Stats]) -> Result<()> {
    let failures = all_stats.iter().flat_map(|stats| &stats.failures).map(|(failure, _)| failure);
    let Some(worst) = failures.min_by_key(|failure| failure.kind().is_some()) else {
        return Ok(());
    };
    let errors: u64 = all_stats.iter().map(Stats::errors).sum();
    let error = match worst {
        Failure::Request(error) => error.clone(),
        Failure::Read(_) => Error::internal(worst.to_string()),
    };
    Err(error.context(format_args!("{errors} of the operations failed")))
}

fn table(all_stats: &[Stats]) -> Table {
    let mut table = Table::new(&HEADER);
    for stats in all_stats {
        let counts = |name: &str, count: u64, errors: u64| {
            let rate = format!("{:.0}", stats.per_second(count));
            [stats.workload.to_string(), name.into(), count.to_string(), errors.to_string(), rate]
        };
        for (name, outcomes) in &stats.by_operation {
            let latencies = QUANTILES.map(|(_, at)| or_dash(micros(outcomes, at).map(readable)));
            let counts = counts(name, outcomes.latencies.len(), outcomes.errors);
            table.push(counts.into_iter().chain(latencies));
        }
        if stats.by_operation.len() != 1 {
            table.push(counts("all", stats.successes(), stats.errors()));
        }
    }
    table
}

/// Prints the caveats that apply to the figures.
fn print_notes(Stats { workload, failures, conflicts, queued, unfinished, .. }: &Stats) {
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

fn as_json(stats: &Stats, dataset: &Dataset, args: &BenchArgs) -> Value {
    let operations = stats.by_operation.iter().map(|(name, outcomes)| {
        let mut object = json!({"count": outcomes.latencies.len(), "errors": outcomes.errors});
        for (field, at) in QUANTILES {
            object[field] = json!(micros(outcomes, at));
        }
        ((*name).to_owned(), object)
    });
    let failures = stats.failures.iter().map(|(failure, count)| {
        let kind = failure.kind().map_or(json!("wrong_read"), |kind| json!(kind));
        json!({"kind": kind, "count": count, "first": failure.to_string()})
    });
    json!({
        "workload": stats.workload.to_string(),
        "mode": dataset.mode,
        "records": args.records,
        "value_size": args.value_size,
        "in_flight": args.in_flight,
        "rate": args.rate,
        "seed": args.seed,
        "seconds": stats.elapsed.as_secs_f64(),
        "count": stats.successes(),
        "per_second": stats.per_second(stats.successes()),
        "errors": stats.errors(),
        "conflicts": stats.conflicts,
        "queued": stats.queued,
        "unfinished": stats.unfinished,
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
