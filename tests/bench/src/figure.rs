//! Figures, what they are compared with, and whether they meet their targets.

use std::fmt::Write;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

use crate::rounds::{Series, Spread};

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Seconds,
    PerSecond,
    Bytes,
    BitsPerSecond,
    FeedSubscription,
    Count,
    Percent,
}

impl Unit {
    fn format(self, value: f64) -> String {
        let scales: &[_] = match self {
            Self::Seconds => &[(1.0, " s"), (1e-3, " ms"), (1e-6, " µs")],
            Self::PerSecond => &[(1e6, "M/s"), (1e3, "k/s"), (1.0, "/s")],
            Self::Bytes => &[(1e9, " GB"), (1e6, " MB"), (1e3, " kB"), (1.0, " B")],
            Self::FeedSubscription => &[(1.0, "")],
            Self::Count => &[(1e6, "M"), (1e3, "k"), (1.0, "")],
            Self::BitsPerSecond => &[(1e6, " Mbit/s")],
            Self::Percent => &[(1.0, "%")],
        };
        let fitting = scales.iter().find(|(scale, _)| value >= *scale);
        let (scale, suffix) = fitting.unwrap_or(&scales[scales.len() - 1]);
        format!("{}{suffix}", three_digits(value / scale))
    }
}

fn three_digits(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{value:.decimals$}")
}

#[derive(Clone, Copy, Serialize)]
#[serde(tag = "kind", content = "bound", rename_all = "snake_case")]
pub enum Target {
    /// These two are in the figure's own unit.
    AtMost(f64),
    AtLeast(f64),
    /// These two are multiples of what the figure was last set against.
    RatioAtMost(f64),
    RatioAtLeast(f64),
}

impl Target {
    fn is_met_by(self, measured: Spread) -> bool {
        match self {
            Self::AtMost(most) | Self::RatioAtMost(most) => measured.median <= most,
            Self::AtLeast(least) | Self::RatioAtLeast(least) => measured.median >= least,
        }
    }

    fn in_words(self, unit: Unit) -> String {
        let rounded = |ratio: f64| (ratio * 1e3).round() / 1e3;
        match self {
            Self::AtMost(most) => format!("at most {}", unit.format(most)),
            Self::AtLeast(least) => format!("at least {}", unit.format(least)),
            Self::RatioAtMost(most) => format!("at most {}x", rounded(most)),
            Self::RatioAtLeast(least) => format!("at least {}x", rounded(least)),
        }
    }
}

struct Comparison {
    name: &'static str,
    theirs: Series,
    ratio: Option<Spread>,
    target: Option<Target>,
    aim: Option<Target>,
}

/// What a figure is followed along as the system grows: so many `of` items or edges.
#[derive(Clone, Copy, Serialize)]
struct Size {
    count: u64,
    of: &'static str,
}

#[must_use]
pub struct Figure {
    label: String,
    series: Series,
    unit: Unit,
    size: Option<Size>,
    target: Option<Target>,
    aim: Option<Target>,
    comparisons: Vec<Comparison>,
}

impl Figure {
    pub fn new(label: impl Into<String>, series: impl Into<Series>, unit: Unit) -> Self {
        let (label, series) = (label.into(), series.into());
        Self { label, series, unit, size: None, target: None, aim: None, comparisons: Vec::new() }
    }

    pub fn time(label: impl Into<String>, time: Duration) -> Self {
        Self::new(label, time.as_secs_f64(), Unit::Seconds)
    }

    /// Makes it one point of the curve that figures with the same label form.
    pub fn with(self, count: u64, of: &'static str) -> Self {
        Self { size: Some(Size { count, of }), ..self }
    }

    /// Adds a ratio to a peer or a baseline in the same unit, if that could be measured.
    pub fn against(mut self, name: &'static str, theirs: impl Into<Series>) -> Self {
        let theirs = theirs.into();
        let ratio = self.series.ratios_to(&theirs).spread();
        self.comparisons.push(Comparison { name, theirs, ratio, target: None, aim: None });
        self
    }

    pub fn target(mut self, target: impl Into<Option<Target>>) -> Self {
        match target.into() {
            None => {}
            own @ Some(Target::AtMost(_) | Target::AtLeast(_)) => self.target = own,
            ratio => self.last_comparison().target = ratio,
        }
        self
    }

    /// A goal beyond the target, which does not count as missed.
    pub fn aim(mut self, aim: Target) -> Self {
        match aim {
            Target::AtMost(_) | Target::AtLeast(_) => self.aim = Some(aim),
            ratio => self.last_comparison().aim = Some(ratio),
        }
        self
    }

    fn last_comparison(&mut self) -> &mut Comparison {
        self.comparisons.last_mut().expect("a ratio needs something to be set against")
    }

    fn spread(&self) -> Spread {
        self.series.spread().expect("the figure was measured")
    }

    /// Whether each target is met, leaving out those whose peer is missing.
    pub fn verdicts(&self) -> impl Iterator<Item = bool> {
        let ratios = self.comparisons.iter().filter_map(|it| Some(it.target?.is_met_by(it.ratio?)));
        self.target.map(|target| target.is_met_by(self.spread())).into_iter().chain(ratios)
    }

    /// A line for itself, and one for each comparison.
    pub fn describe(&self, is_judged: bool) -> String {
        let range = |spread: Spread, format: &dyn Fn(f64) -> String| match self.series.rounds() {
            [_] => String::new(),
            _ => format!(" ({} to {})", format(spread.min), format(spread.max)),
        };
        let verdict = |kind: &str, miss: &str, target: Option<Target>, measured: Option<Spread>| {
            let Some(target) = target else { return String::new() };
            let met = measured.filter(|_| is_judged).map(|it| target.is_met_by(it));
            let verdict = met.map_or("not judged", |met| if met { "met" } else { miss });
            format!("  [{kind} {}: {verdict}]", target.in_words(self.unit))
        };
        let (own, in_unit) = (self.spread(), |value| self.unit.format(value));
        let label = match self.size {
            Some(Size { count, of }) => format!("{}, {of}: {count}", self.label),
            None => self.label.clone(),
        };
        let mut text = format!("  {label:<52} {:>11}{}", in_unit(own.median), range(own, &in_unit));
        text += &verdict("target", "MISSED", self.target, Some(own));
        text += &verdict("aim", "not yet", self.aim, Some(own));
        for Comparison { name, theirs, ratio, target, aim } in &self.comparisons {
            match ratio.zip(theirs.spread()) {
                Some((ratio, theirs)) => {
                    let (median, range) = (three_digits(ratio.median), range(ratio, &three_digits));
                    write!(text, "\n      {median}x{range} {name}, at {}", in_unit(theirs.median))
                }
                None => write!(text, "\n      no figure for {name}"),
            }
            .expect("it is memory");
            text += &verdict("target", "MISSED", *target, *ratio);
            text += &verdict("aim", "not yet", *aim, *ratio);
        }
        text
    }

    pub fn to_json(&self) -> Value {
        let comparison = |it: &Comparison| {
            json!({
                "name": it.name, "rounds": it.theirs.rounds(), "ratio": it.ratio,
                "target": it.target, "aim": it.aim,
            })
        };
        json!({
            "label": self.label.trim(), "unit": self.unit, "size": self.size,
            "value": self.spread(), "rounds": self.series.rounds(), "target": self.target,
            "aim": self.aim, "against": Vec::from_iter(self.comparisons.iter().map(comparison)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_peer_has_its_own_target() {
        let figure = Figure::new("puts", 100.0, Unit::PerSecond);
        let figure = figure.against("fast", 200.0).target(Target::RatioAtLeast(1.0));
        let figure = figure.against("absent", None).target(Target::RatioAtLeast(1.0));
        let figure = figure.against("slow", 5.0).target(Target::RatioAtLeast(10.0));
        let figure = figure.aim(Target::RatioAtLeast(100.0));
        assert_eq!(Vec::from_iter(figure.verdicts()), [false, true]);
    }
}
