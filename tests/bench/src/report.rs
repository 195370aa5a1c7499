//! Figures, what they are compared with, and whether they meet their targets.

use std::cell::Cell;
use std::time::Duration;

#[derive(Clone, Copy)]
pub enum Unit {
    Seconds,
    PerSecond,
    Bytes,
    BitsPerSecond,
    Share,
}

impl Unit {
    fn format(self, value: f64) -> String {
        let scales: &[_] = match self {
            Self::Seconds => &[(1.0, " s"), (1e-3, " ms"), (1e-6, " µs")],
            Self::PerSecond => &[(1e6, "M/s"), (1e3, "k/s"), (1.0, "/s")],
            Self::Bytes => &[(1e9, " GB"), (1e6, " MB"), (1e3, " kB")],
            Self::Share => &[(1.0, "")],
            Self::BitsPerSecond => &[(1e6, " Mbit/s")],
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

#[derive(Clone, Copy)]
pub enum Target {
    /// These two are in the figure's own unit.
    AtMost(f64),
    AtLeast(f64),
    /// These two are multiples of the first thing that the figure is set against.
    RatioAtMost(f64),
    RatioAtLeast(f64),
}

#[must_use]
pub struct Figure {
    label: String,
    value: f64,
    unit: Unit,
    others: Vec<(&'static str, f64)>,
    target: Option<Target>,
}

impl Figure {
    pub fn new(label: impl Into<String>, value: f64, unit: Unit) -> Self {
        Self { label: label.into(), value, unit, others: Vec::new(), target: None }
    }

    pub fn time(label: impl Into<String>, time: Duration) -> Self {
        Self::new(label, time.as_secs_f64(), Unit::Seconds)
    }

    /// Adds a ratio to a peer or a baseline in the same unit, if that could be measured.
    pub fn against(mut self, name: &'static str, value: impl Into<Option<f64>>) -> Self {
        self.others.extend(value.into().map(|value| (name, value)));
        self
    }

    pub fn target(self, target: impl Into<Option<Target>>) -> Self {
        Self { target: target.into(), ..self }
    }

    /// The target in words, and whether it is met. That is unknown without the peer.
    fn verdict(&self) -> Option<(String, Option<bool>)> {
        let ratio = self.others.first().map(|(_, other)| self.value / other);
        Some(match self.target? {
            Target::AtMost(most) => {
                (format!("at most {}", self.unit.format(most)), Some(self.value <= most))
            }
            Target::AtLeast(least) => {
                (format!("at least {}", self.unit.format(least)), Some(self.value >= least))
            }
            Target::RatioAtMost(most) => (format!("at most {most}x"), ratio.map(|it| it <= most)),
            Target::RatioAtLeast(least) => {
                (format!("at least {least}x"), ratio.map(|it| it >= least))
            }
        })
    }
}

/// One run of the suite: its scale, and its score so far.
pub struct Bench {
    quick: bool,
    met: Cell<u32>,
    missed: Cell<u32>,
}

impl Bench {
    pub fn new(quick: bool) -> Self {
        Self { quick, met: Cell::new(0), missed: Cell::new(0) }
    }

    pub fn scale<T>(&self, full: T, quick: T) -> T {
        if self.quick { quick } else { full }
    }

    /// How long to measure for.
    pub fn seconds(&self, full: u64) -> Duration {
        Duration::from_secs(full) / self.scale(1, 10)
    }

    pub fn show(&self, figure: Figure) {
        let Figure { label, value, unit, others, .. } = &figure;
        let mut line = format!("  {label:<40} {:>11}", unit.format(*value));
        for (name, other) in others {
            line += &format!("  {}x {name} ({})", three_digits(value / other), unit.format(*other));
        }
        if let Some((target, met)) = figure.verdict() {
            let met = met.filter(|_| !self.quick);
            let verdict = met.map_or("not judged", |met| if met { "met" } else { "MISSED" });
            line += &format!("  [target {target}: {verdict}]");
            self.met.update(|count| count + u32::from(met == Some(true)));
            self.missed.update(|count| count + u32::from(met == Some(false)));
        }
        println!("{line}");
    }

    pub fn summarise(&self) {
        if self.quick {
            println!("--quick only shows that the benchmarks run; its figures mean little.");
        } else {
            println!("Targets: {} met, {} missed.", self.met.get(), self.missed.get());
        }
    }
}
