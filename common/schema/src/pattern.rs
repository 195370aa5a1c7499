//! The size of a schema's regular expressions.
//!
//! They are matched without backtracking, so a match takes at most the text's length times the number
//! of *positions*: the pattern's characters and classes, with each counted repetition written out.

use foreshore_model::limits::Limit;
use foreshore_model::{Error, Result};
use regex_syntax::ast::parse::Parser;
use regex_syntax::hir::{Class, Hir, HirKind};

const WHAT: &str = "size of its patterns, with their repetitions written out,";
const POSITIONS: Limit = Limit { what: WHAT, unit: "characters", max: 5_000 };
/// A class such as `\p{L}` is one position, and has hundreds of these.
const RANGES: Limit = Limit { what: WHAT, unit: "ranges of characters", max: 100_000 };
/// Each pattern keeps caches, however short it is.
const FEWEST_POSITIONS: usize = 32;

/// The total size of the patterns so far.
#[derive(Default)]
pub(crate) struct Patterns {
    positions: usize,
    ranges: usize,
}

impl Patterns {
    /// Returns the pattern's positions.
    pub fn add(&mut self, pattern: &str) -> Result<usize> {
        let refuse = |why: &dyn std::fmt::Display| {
            Error::invalid(format!("pattern \"{pattern:.100}\" cannot be used: {why}"))
        };
        Parser::new().parse(pattern).map_err(|cause| refuse(cause.kind()))?;
        let hir = regex_syntax::parse(&with_ascii_classes(pattern)).map_err(|it| refuse(&it))?;
        let positions = size(&hir, |_| 1);
        self.positions = self.positions.saturating_add(positions.max(FEWEST_POSITIONS));
        self.ranges = self.ranges.saturating_add(size(&hir, ranges));
        POSITIONS.check(self.positions).and(RANGES.check(self.ranges)).map(|()| positions)
    }
}

/// In JSON Schema, `\d`, `\s` and `\w` have a few ranges each, and not all those of Unicode.
fn with_ascii_classes(pattern: &str) -> String {
    let (mut changed, mut rest) = (String::new(), pattern.chars());
    while let Some(next) = rest.next() {
        match (next == '\\').then(|| rest.next()).flatten() {
            Some('d' | 's' | 'w') => changed.push_str("[[:word:]]"),
            Some('D' | 'S' | 'W') => changed.push_str("[[:^word:]]"),
            escaped => changed.extend([next].into_iter().chain(escaped)),
        }
    }
    changed
}

fn ranges(class: &Class) -> usize {
    match class {
        Class::Unicode(class) => class.ranges().len(),
        Class::Bytes(class) => class.ranges().len(),
    }
}

fn size(hir: &Hir, of_class: fn(&Class) -> usize) -> usize {
    match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => 1,
        HirKind::Literal(literal) => literal.0.len(),
        HirKind::Class(class) => of_class(class),
        HirKind::Capture(capture) => size(&capture.sub, of_class),
        HirKind::Repetition(repeated) => {
            let times = repeated.max.unwrap_or(repeated.min).max(1);
            size(&repeated.sub, of_class).saturating_mul(times as usize)
        }
        HirKind::Concat(parts) | HirKind::Alternation(parts) => {
            parts.iter().map(|part| size(part, of_class)).fold(0, usize::saturating_add)
        }
    }
}
