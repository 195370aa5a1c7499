use foreshore_plugin::Result;
use serde::{Deserialize, Serialize};
use serde_json::Number;

/// Whole numbers stay exact for as long as they fit in 64 bits.
#[derive(Clone, Serialize, Deserialize)]
pub struct Summary {
    count: u64,
    sum: Number,
    min: Number,
    max: Number,
}

impl Summary {
    pub fn of(number: Number) -> Self {
        Self { count: 1, sum: number.clone(), min: number.clone(), max: number }
    }

    pub fn add(&mut self, other: Self) -> Result<()> {
        self.count += other.count;
        self.sum = sum(&self.sum, &other.sum).ok_or("a sum is too large for a JSON number")?;
        if is_less(&other.min, &self.min) {
            self.min = other.min;
        }
        if is_less(&self.max, &other.max) {
            self.max = other.max;
        }
        Ok(())
    }
}

fn sum(a: &Number, b: &Number) -> Option<Number> {
    let exact = a.as_i128().zip(b.as_i128()).and_then(|(a, b)| Number::from_i128(a + b));
    exact.or_else(|| Number::from_f64(a.as_f64()? + b.as_f64()?))
}

fn is_less(a: &Number, b: &Number) -> bool {
    a.as_i128().zip(b.as_i128()).map_or_else(|| a.as_f64() < b.as_f64(), |(a, b)| a < b)
}
