use foreshore_plugin::Timestamp;
use jiff::{Span, SpanRelativeTo};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"an object like {"interval":"1h","after":"7d"}"#)]
pub struct Config {
    pub interval: Interval,
    /// How long after its end an interval is folded.
    pub after: Micros,
    /// Where the number is, if items are objects. Dots lead into nested ones.
    pub field: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Micros(pub i64);

impl TryFrom<String> for Micros {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let exact = |span: Span| span.to_duration(SpanRelativeTo::days_are_24_hours());
        let duration = text.parse().and_then(exact).ok().filter(|it| !it.is_negative());
        let micros = duration.and_then(|duration| duration.as_micros().try_into().ok());
        micros.map(Self).ok_or_else(|| format!("{text:?} is not a duration such as 90s, 1h or 30d"))
    }
}

/// Intervals are counted from the Unix epoch, so days begin at midnight UTC.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Interval {
    pub micros: i64,
    text: String,
}

impl TryFrom<String> for Interval {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match Micros::try_from(text.clone())? {
            Micros(0) => Err("the interval cannot be zero".into()),
            Micros(micros) => Ok(Self { micros, text }),
        }
    }
}

impl Interval {
    /// The start of the interval that `time` lies in.
    pub fn start_of(&self, time: Timestamp) -> Timestamp {
        time.saturating_sub(time.rem_euclid(self.micros))
    }

    /// The key of a summary. It names the interval, so that those of two lengths never mix.
    pub fn key(&self, start: Timestamp) -> String {
        match jiff::Timestamp::from_microsecond(start) {
            Ok(time) => format!("{}{}/{time}", super::SUMMARY_PREFIX, self.text),
            Err(_) => format!("{}{}/{start}", super::SUMMARY_PREFIX, self.text),
        }
    }
}
