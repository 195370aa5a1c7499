//! `multipleOf` with a decimal fraction, such as 0.01.
//!
//! boon divides in binary floating point, where 19.99 is no multiple of 0.01. It takes no keywords of
//! ours, but it takes formats. So each such keyword becomes a format that divides in decimal.
//!
//! A format is a plain function of the value. So there is a fixed set of them, and each finds its factor
//! in a table that the thread fills before a check.

use std::cell::Cell;
use std::collections::HashSet;
use std::fmt::LowerExp;
use std::ptr;

use boon::{Compiler, Format};
use foreshore_model::Result;
use foreshore_model::limits::Limit;
use serde_json::{Map, Value, json};

const MOST: usize = 16;
const FRACTIONS: Limit =
    Limit { what: "list of fractions in multipleOf", unit: "numbers", max: MOST };

macro_rules! formats {
    ($($slot:literal)*) => {
        [$(Format { name: concat!("foreshore:multipleOf:", $slot), func: check::<$slot> }),*]
    };
}

const FORMATS: [Format; MOST] = formats!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

thread_local! {
    static IN_USE: Cell<[f64; MOST]> = const { Cell::new([0.0; MOST]) };
}

/// The distinct factors of one schema that are checked here.
#[derive(Default)]
pub(crate) struct Fractions {
    factors: [f64; MOST],
    count: usize,
}

impl Fractions {
    /// Replaces the keywords within `part`. `subschemas` has the address of each value that is one.
    pub fn rewrite(&mut self, part: &mut Value, subschemas: &HashSet<*const Value>) -> Result<()> {
        let is_subschema = subschemas.contains(&ptr::from_ref(&*part));
        match part {
            Value::Array(list) => list.iter_mut().try_for_each(|it| self.rewrite(it, subschemas)),
            Value::Object(fields) => {
                // These come first, since a change to an object moves its fields.
                fields.values_mut().try_for_each(|it| self.rewrite(it, subschemas))?;
                if is_subschema { self.replace_keyword(fields) } else { Ok(()) }
            }
            _ => Ok(()),
        }
    }

    /// The format goes in `allOf`, since the subschema may have one of its own. A subschema that is
    /// malformed stays so.
    fn replace_keyword(&mut self, schema: &mut Map<String, Value>) -> Result<()> {
        let factor = schema.get("multipleOf").and_then(Value::as_f64);
        // Division by any other is exact in binary.
        let Some(factor) = factor.filter(|it| *it > 0.0 && (it * 1024.0).fract() > 0.0) else {
            return Ok(());
        };
        let format = json!({"format": FORMATS[self.slot(factor)?].name});
        match schema.get_mut("allOf") {
            None => _ = schema.insert("allOf".into(), Value::Array(vec![format])),
            Some(Value::Array(all)) if !all.is_empty() => all.push(format),
            Some(_) => return Ok(()),
        }
        schema.remove("multipleOf");
        Ok(())
    }

    fn slot(&mut self, factor: f64) -> Result<usize> {
        if let Some(known) = self.factors.iter().position(|it| *it == factor) {
            return Ok(known);
        }
        FRACTIONS.check(self.count + 1)?;
        self.factors[self.count] = factor;
        self.count += 1;
        Ok(self.count - 1)
    }

    pub fn register(&self, compiler: &mut Compiler) {
        FORMATS.into_iter().take(self.count).for_each(|format| compiler.register_format(format));
    }

    /// Has the formats use these factors, on this thread.
    pub fn install(&self) {
        IN_USE.set(self.factors);
    }
}

/// Whether the format of this name stands for a `multipleOf`.
pub(crate) fn is_format(name: &str) -> bool {
    FORMATS.iter().any(|format| format.name == name)
}

fn check<const SLOT: usize>(value: &Value) -> Result<(), Box<dyn std::error::Error>> {
    let Value::Number(number) = value else { return Ok(()) };
    let factor = IN_USE.get()[SLOT];
    let decimal = match number.as_u64().or(number.as_i64().map(i64::unsigned_abs)) {
        Some(whole) => Decimal::of(whole),
        None => number.as_f64().and_then(|it| Decimal::of(it.abs())),
    };
    if decimal.zip(Decimal::of(factor)).is_some_and(|(it, factor)| it.is_multiple_of(factor)) {
        return Ok(());
    }
    Err(format!("must be a multiple of {factor}").into())
}

/// `digits` times ten to the power `exponent`. Unless they are zero, the digits do not end in a zero.
#[derive(Clone, Copy)]
struct Decimal {
    digits: u128,
    exponent: i32,
}

impl Decimal {
    /// A float gives the shortest decimal that reads back as it, so 19.99 is as it was written.
    fn of(number: impl LowerExp) -> Option<Self> {
        let text = format!("{number:e}");
        let (mantissa, exponent) = text.split_once('e')?;
        let places = mantissa.split_once('.').map_or(0, |(_, fraction)| fraction.len());
        let digits = mantissa.replace('.', "").parse().ok()?;
        Some(Self { digits, exponent: exponent.parse::<i32>().ok()? - places as i32 })
    }

    /// `factor` is not zero.
    fn is_multiple_of(self, factor: Self) -> bool {
        if self.exponent < factor.exponent {
            return self.digits == 0;
        }
        // The factor's digits fit in 64 bits, so further zeros would divide out no more twos or fives.
        let zeros = (self.exponent - factor.exponent).min(64);
        (0..zeros).fold(self.digits % factor.digits, |rest, _| rest * 10 % factor.digits) == 0
    }
}
