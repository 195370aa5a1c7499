//! The figures of one scrape, and their text.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

pub(super) type Labels = Vec<(&'static str, String)>;
/// Their sum, and the count in each bucket, by its upper bound.
type Times = (Duration, Vec<(Option<Duration>, u64)>);

#[derive(Debug, Default)]
pub(super) struct Scrape(Vec<Family>);

#[derive(Debug)]
struct Family {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    series: Vec<(Labels, Sample)>,
}

#[derive(Debug)]
enum Sample {
    Number(f64),
    Times(Times),
}

type Name = &'static str;

/// Series with the same labels are added up.
impl Scrape {
    pub fn gauge(&mut self, name: Name, help: Name, all: impl IntoIterator<Item = (Labels, f64)>) {
        self.0.push(Family { name, help, kind: MetricType::Gauge, series: summed(all) });
    }

    pub fn counter(
        &mut self,
        name: Name,
        help: Name,
        all: impl IntoIterator<Item = (Labels, f64)>,
    ) {
        self.0.push(Family { name, help, kind: MetricType::Counter, series: summed(all) });
    }

    pub fn histogram(
        &mut self,
        name: Name,
        help: Name,
        all: impl IntoIterator<Item = (Labels, Times)>,
    ) {
        let series =
            all.into_iter().map(|(labels, times)| (labels, Sample::Times(times))).collect();
        self.0.push(Family { name, help, kind: MetricType::Histogram, series });
    }

    pub fn into_text(self) -> String {
        let (mut registry, mut text) = (Registry::with_prefix("foreshore"), String::new());
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut text, &registry).expect("a string takes any text");
        text
    }
}

fn summed(all: impl IntoIterator<Item = (Labels, f64)>) -> Vec<(Labels, Sample)> {
    let mut series = BTreeMap::<Labels, f64>::new();
    for (labels, value) in all {
        *series.entry(labels).or_default() += value;
    }
    series.into_iter().map(|(labels, value)| (labels, Sample::Number(value))).collect()
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for Family { name, help, kind, series } in self.0.iter().filter(|it| !it.series.is_empty())
        {
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (labels, sample) in series {
                match labels.is_empty() {
                    true => sample.encode(&mut family)?,
                    false => sample.encode(&mut family.encode_family(labels)?)?,
                }
            }
        }
        Ok(())
    }
}

impl Sample {
    fn encode(&self, encoder: &mut MetricEncoder) -> fmt::Result {
        match self {
            // The encoder goes by the family's kind, and gives a counter its suffix.
            Self::Number(value) => encoder.encode_gauge(value),
            Self::Times((sum, buckets)) => {
                let count = buckets.iter().map(|(_, count)| count).sum();
                let bounded = buckets
                    .iter()
                    .filter_map(|(bound, n)| Some((bound.as_ref()?.as_secs_f64(), *n)));
                encoder.encode_histogram::<NoLabelSet>(
                    sum.as_secs_f64(),
                    count,
                    &Vec::from_iter(bounded),
                    None,
                )
            }
        }
    }
}
