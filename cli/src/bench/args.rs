//! The flags of `bench`.

use std::time::Duration;

use clap::{Args, value_parser};
use foreshore::units::{format_size, parse_duration, parse_size};
use foreshore::{Error, Mode, Result, Scope, limits};
use foreshore_json::options::{MODES, one_of};

use super::values;
use super::workload::Workload;
use crate::flags::FreshnessFlags;

const LONGEST_RUN: Duration = Duration::from_hours(7 * 24);

#[derive(Args)]
pub struct BenchArgs {
    /// The workloads to run, in this order
    #[arg(value_name = "WORKLOAD", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "a,b,c,d,e,f")]
    pub workloads: Vec<Workload>,
    /// Work under a fresh prefix in this NS or NS/ID-PREFIX, instead of creating a namespace
    #[arg(long, value_name = "SCOPE", value_parser = one_namespace)]
    pub scope: Option<Scope>,
    /// The mode of the namespace that is created
    #[arg(long, default_value = "serial", conflicts_with = "scope")]
    #[arg(value_parser = one_of::<Mode>(MODES))]
    pub mode: Mode,
    /// How many records to load first
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    #[arg(value_parser = value_parser!(u64).range(1..=100_000_000))]
    pub records: u64,
    /// The size of each value
    #[arg(long, value_name = "SIZE", default_value = "100B", value_parser = value_size)]
    pub value_size: usize,
    /// How many operations may be under way at once
    #[arg(long, value_name = "N", default_value_t = 32)]
    #[arg(value_parser = value_parser!(u16).range(1..=4096))]
    pub in_flight: u16,
    /// How long each workload runs
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = run_time)]
    pub duration: Duration,
    /// End each workload after this many operations, instead of after a time
    #[arg(long, value_name = "N", conflicts_with = "duration")]
    #[arg(value_parser = value_parser!(u64).range(1..=1_000_000_000_000))]
    pub operations: Option<u64>,
    /// Start this many operations a second, and time each from when it was due
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000_000))]
    pub rate: Option<u32>,
    /// On an edge, time a write up to the core's decision, instead of until it is queued
    #[arg(long)]
    pub wait: bool,
    /// Decides the operations, their records and the values
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub seed: u64,
    #[command(flatten)]
    pub freshness: FreshnessFlags,
}

fn one_namespace(text: &str) -> Result<Scope> {
    let scope: Scope = text.parse()?;
    if scope.is_all() {
        return Err(Error::invalid("name one namespace instead of `*`"));
    }
    Ok(scope)
}

fn value_size(text: &str) -> Result<usize> {
    let [least, most] = [values::SMALLEST, limits::CHUNK.max].map(|size| size as u64);
    match parse_size(text)? {
        size if (least..=most).contains(&size) => Ok(size as usize),
        _ => Err(Error::invalid(format!(
            "give a size from {} to {}",
            format_size(least),
            format_size(most)
        ))),
    }
}

fn run_time(text: &str) -> Result<Duration> {
    match parse_duration(text)? {
        time if !time.is_zero() && time <= LONGEST_RUN => Ok(time),
        _ => Err(Error::invalid("give a duration above zero, and of a week at most")),
    }
}
