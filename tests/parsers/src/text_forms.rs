//! What people type in flags and files. The input is tried as each kind of thing.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use foreshore_model::ErrorKind::Invalid;
use foreshore_model::units::{format_duration, parse_duration, parse_size, parse_time};
use foreshore_model::{Error, Metric, Position, Result, Scope, Version};

use crate::{Budget, Parser, accepted, samples};

pub const TEXT_FORMS: Parser = Parser { seeds, check };

/// A refusal quotes the input, with escapes.
const BUDGET: Budget = Budget { fixed: 1 << 10, per_byte: 32 };

fn seeds() -> Vec<Vec<u8>> {
    let (position, time) = (samples::position(300).to_string(), "2026-03-01T09:30:00.5+01:00");
    [
        "1h30m",
        "0.25 s",
        "64MiB",
        "1.5GB",
        "*",
        "sales/shop 7/é",
        "cosine",
        "1772353800000000",
        time,
        &position,
    ]
    .map(Vec::from)
    .into()
}

fn check(input: &[u8]) -> bool {
    let text = &*String::from_utf8_lossy(input);
    let readings = [
        reads_back(text, parse_size, u64::to_string),
        accepted(BUDGET.hold(text.len(), || parse_time(text, None)), Invalid).is_some(),
        reads_back(text, parse_duration, |duration| format_duration(*duration)),
        is::<Scope>(text),
        is::<Position>(text),
        is::<Version>(text),
        is::<Metric>(text),
    ];
    readings.contains(&true)
}

fn is<T: FromStr<Err = Error> + Display + Debug + PartialEq>(text: &str) -> bool {
    reads_back(text, T::from_str, T::to_string)
}

fn reads_back<T: Debug + PartialEq>(
    text: &str,
    parse: fn(&str) -> Result<T>,
    write: fn(&T) -> String,
) -> bool {
    let value = accepted(BUDGET.hold(text.len(), || parse(text)), Invalid);
    value.inspect(|value| assert_eq!(parse(&write(value)).as_ref(), Ok(value))).is_some()
}
