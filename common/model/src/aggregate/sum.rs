//! Exact sums of decimal numbers, and their averages.
//!
//! A sum is kept in fixed point, with as many decimal places as any of its terms had. That is as
//! fast as adding floats, and enough for money and for most measurements. A term that does not fit
//! is added with arbitrary precision, so the order of the terms never matters.

use std::num::NonZeroU64;

use bigdecimal::num_bigint::BigInt;
use bigdecimal::{BigDecimal, RoundingMode};

use super::canonical::decimal_json;
use crate::filter::Field;
use crate::{Error, Result};

/// With this many decimal places, there are 16 digits left before the point.
const MOST_PLACES: u32 = 22;
/// More than a 64-bit float has, so that a reader gets the nearest one.
const AVERAGE_DIGITS: NonZeroU64 = NonZeroU64::new(20).unwrap();
/// A division keeps this many more places than its dividend. A count has at most 20 digits, so
/// more are left than are kept after rounding.
const DIVISION_PLACES: u32 = 42;

#[derive(Default)]
pub(super) struct Sum {
    /// The sum is `units` divided by ten to the power of `places`, and `rest`.
    units: i128,
    places: u32,
    rest: Option<Box<BigDecimal>>,
    terms: u64,
}

impl Sum {
    /// Returns false for what cannot be added.
    #[inline]
    pub fn add(&mut self, field: &Field) -> bool {
        self.terms += 1;
        self.add_fixed(field).is_some()
            || field.exact().map(|number| **self.rest.get_or_insert_default() += number).is_some()
    }

    /// Changes nothing if it returns None.
    #[inline]
    fn add_fixed(&mut self, field: &Field) -> Option<()> {
        let (units, places) = match field {
            Field::Integer(integer) => (*integer, 0),
            Field::Decimal(_, text) => fixed_point(text)?,
            _ => return None,
        };
        let common = places.max(self.places);
        let ours = shifted(self.units, common - self.places)?;
        self.units = ours.checked_add(shifted(units, common - places)?)?;
        self.places = common;
        Some(())
    }

    /// Whether it has needed arbitrary precision.
    pub fn is_large(&self) -> bool {
        self.rest.is_some()
    }

    fn exact(self) -> BigDecimal {
        let fixed = BigDecimal::new(self.units.into(), self.places.into());
        match self.rest {
            Some(rest) => fixed + *rest,
            None => fixed,
        }
    }

    pub fn total(self) -> Result<String> {
        finite_json(&self.exact(), "sum")
    }

    pub fn average(self) -> Result<String> {
        if self.terms == 0 {
            return Ok("null".into());
        }
        let (terms, total) = (BigInt::from(self.terms), self.exact().normalized());
        // So that the average of one number is that number, however long.
        let digits = AVERAGE_DIGITS.saturating_add(total.digits().saturating_sub(19));
        let (units, places) = total.into_bigint_and_exponent();
        let quotient = units * BigInt::from(10_u8).pow(DIVISION_PLACES) / terms;
        let average = BigDecimal::new(quotient, places + i64::from(DIVISION_PLACES));
        finite_json(&average.with_precision_round(digits, RoundingMode::HalfUp), "average")
    }
}

fn finite_json(number: &BigDecimal, what: &str) -> Result<String> {
    let json = decimal_json(number);
    // Most readers of JSON would take it for infinity.
    if !json.parse().is_ok_and(f64::is_finite) {
        return Err(Error::invalid(format!("the {what} is beyond a 64-bit float")));
    }
    Ok(json)
}

#[inline]
fn shifted(units: i128, places: u32) -> Option<i128> {
    if places == 0 { Some(units) } else { units.checked_mul(10_i128.checked_pow(places)?) }
}

/// A JSON number as its units and decimal places, if its digits fit in 64 bits.
#[inline]
fn fixed_point(number: &str) -> Option<(i128, u32)> {
    let unsigned = number.strip_prefix('-').unwrap_or(number);
    let (mut digits, mut places, mut is_fraction) = (0_u64, 0_i64, false);
    for (at, byte) in unsigned.bytes().enumerate() {
        match byte {
            b'0'..=b'9' => {
                digits = digits.checked_mul(10)?.checked_add(u64::from(byte - b'0'))?;
                places += i64::from(is_fraction);
            }
            b'.' => is_fraction = true,
            _ => {
                places -= i64::from(unsigned.get(at + 1..)?.parse::<i8>().ok()?);
                break;
            }
        }
    }
    let units = if unsigned.len() < number.len() { -i128::from(digits) } else { digits.into() };
    match u32::try_from(places) {
        Ok(places) => (places <= MOST_PLACES).then_some((units, places)),
        Err(_) => Some((shifted(units, u32::try_from(-places).ok()?)?, 0)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn fixed_point_gives_what_arbitrary_precision_does(
            terms in prop::collection::vec(
                r"-?(0|[1-9][0-9]{0,3}|[1-9][0-9]{15,38})(\.[0-9]{1,3}|\.[0-9]{15,25})?([eE][+-]?[0-3]?[0-9])?",
                0..12,
            ),
        ) {
            let (mut sum, mut expected) = (Sum::default(), BigDecimal::default());
            for term in &terms {
                prop_assert!(sum.add(&Field::read(term).unwrap()));
                expected += term.parse::<BigDecimal>().unwrap();
            }
            prop_assert_eq!(sum.exact(), expected);
        }
    }
}
