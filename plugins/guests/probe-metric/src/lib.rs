//! A metric for Foreshore's own tests: the Euclidean distance, unless its config says otherwise.

use std::hint::black_box;

use foreshore_plugin::Result;
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    /// Multiplies each distance. It may be negative.
    scale: Option<f32>,
    fault: Option<Fault>,
    /// Triggers the fault only for a vector that starts with this.
    at: Option<f32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Fault {
    Trap,
    Nan,
    Error,
    Spin,
}

fn probe(config: &Option<Config>, a: &[f32], b: &[f32]) -> Result<f32> {
    let plain = Config::default();
    let Config { scale, fault, at } = config.as_ref().unwrap_or(&plain);
    match fault.as_ref().filter(|_| at.is_none_or(|at| at == a[0] || at == b[0])) {
        Some(Fault::Trap) => panic!("told to trap"),
        Some(Fault::Nan) => Ok(f32::NAN),
        Some(Fault::Error) => Err("told to fail".into()),
        Some(Fault::Spin) => loop {
            black_box(());
        },
        None => {
            let squares = a.iter().zip(b).map(|(a, b)| (a - b) * (a - b));
            Ok(scale.unwrap_or(1.0) * squares.sum::<f32>().sqrt())
        }
    }
}

foreshore_plugin::metric!(probe);
