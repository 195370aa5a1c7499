//! The BM25 score.
//!
//! Of `N` documents with an average length of `avg`, let `n` have some clause. One of length `len`
//! that has it `f` times scores
//!
//! ```text
//! ln(1 + (N - n + 0.5) / (n + 0.5))  *  f (k1 + 1) / (f + k1 (1 - b + b len / avg))
//! ```
//!
//! So rare words count for more, each repeat adds less than the one before, and a word counts for
//! less in a long text. A document's score is the sum over the query's clauses.

const K1: f64 = 1.2;
const B: f64 = 0.75;
const UNIT: f64 = (1u64 << 40) as f64;

/// In fixed point, so that a sum does not depend on its order, and a sum of bounds is a bound.
pub(crate) type Score = i64;

pub(crate) fn to_float(score: Score) -> f32 {
    (score as f64 / UNIT) as f32
}

/// Counts of the documents that are searched.
pub(crate) struct Statistics {
    pub documents: u64,
    pub tokens: u64,
    /// For each clause, how many documents have it.
    pub matching: Vec<u64>,
}

/// The parts of one clause's score that are the same for every document.
#[derive(Clone, Copy)]
pub(crate) struct Weight {
    limit: f64,
    per_token: f64,
}

impl Statistics {
    pub fn weight(&self, matching: u64, repeats: u32) -> Weight {
        let (all, matching) = (self.documents as f64, matching as f64);
        let rarity = ((all - matching + 0.5) / (matching + 0.5)).ln_1p();
        let average_length = (self.tokens as f64 / all).max(1.0);
        Weight {
            limit: rarity * (K1 + 1.0) * f64::from(repeats) * UNIT,
            per_token: K1 * B / average_length,
        }
    }
}

impl Weight {
    /// Always above zero. It rises with `frequency`, and falls with `length`.
    #[inline]
    pub fn score(self, frequency: u32, length: u32) -> Score {
        let frequency = f64::from(frequency);
        let divisor = frequency + K1 * (1.0 - B) + self.per_token * f64::from(length.max(1));
        (self.limit * frequency / divisor) as Score + 1
    }
}
