//! The first-party metrics against plain formulas, and a metric that goes wrong.

use std::time::Duration;

use foreshore_host::{Component, Limits, Sandbox};
use foreshore_model::{ErrorKind, Result};
use serde_json::{Value as Json, json};

use crate::fixture::{COUNTER, SANDBOX, Table, built};

fn measure(metric: &Component, config: &Json, query: &[f32], points: &[f32]) -> Result<Vec<f32>> {
    let mut distances = vec![f32::NAN];
    let mut measurer = metric.measurer("tested", Some(&config.to_string()), "ann")?;
    measurer.distances(query, points, &mut distances).map(|()| distances)
}

#[track_caller]
fn assert_near(got: &[f32], wanted: &[f64]) {
    let is_near = |(got, wanted): (&f32, &f64)| (f64::from(*got) - wanted).abs() <= 1e-5 * wanted;
    assert!(got.len() == wanted.len() && got.iter().zip(wanted).all(is_near), "{got:?} {wanted:?}");
}

#[track_caller]
fn assert_blamed(outcome: Result<Vec<f32>>, cause: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Plugin, "{error}");
    assert!(error.message().starts_with("metric \"tested\": "), "{error}");
    assert!(error.message().contains(cause), "{error}");
}

#[test]
fn haversine_measures_arcs_of_the_earth_in_km() {
    let metric = SANDBOX.compile(&built("haversine")).unwrap();
    let degree = 6371.0088 * std::f64::consts::PI / 180.0;
    // Itself, across the date line, a pole, and the far side of the Earth.
    let points = [0.0, 179.5, 0.0, -179.5, 90.0, 12.0, 0.0, -0.5];
    let got = measure(&metric, &Json::Null, &[0.0, 179.5], &points).unwrap();
    assert_near(&got, &[0.0, 1.0, 90.0, 180.0].map(|degrees| degrees * degree));
    // Over the pole.
    let got = measure(&metric, &Json::Null, &[60.0, 10.0], &[60.0, -170.0]).unwrap();
    assert_near(&got, &[60.0 * degree]);
    assert_blamed(measure(&metric, &Json::Null, &[0.0; 3], &[0.0; 3]), "has 3 dimensions");
}

#[test]
fn weighted_l2_agrees_with_the_formula_at_any_dimension_and_batch_size() {
    let metric = SANDBOX.compile(&built("weighted-l2")).unwrap();
    let numbers =
        |from: usize, count| Vec::from_iter((from..from + count).map(|n| (n as f32).sin()));
    for (dimensions, count) in [(1, 1), (3, 0), (16, 2), (39, 1000), (16_384, 3)] {
        let weights = Vec::from_iter((0..dimensions).map(|n| (n + 1) % 3));
        let (query, points) = (numbers(0, dimensions), numbers(7, dimensions * count));
        let plain = |point: &[f32]| {
            let term = |n: usize| weights[n] as f64 * f64::from(point[n] - query[n]).powi(2);
            (0..dimensions).map(term).sum::<f64>().sqrt()
        };
        let got = measure(&metric, &json!({"weights": weights}), &query, &points).unwrap();
        assert_near(&got, &Vec::from_iter(points.chunks(dimensions).map(plain)));
    }
    let two = json!({"weights": [1, 2]});
    assert_blamed(measure(&metric, &two, &[0.0; 3], &[0.0; 3]), "2 weights");
    for weights in ["[]", "[1,-1]", "[1e99]"] {
        metric.check_config(Some(format!(r#"{{"weights":{weights}}}"#))).unwrap_err();
    }
}

#[test]
fn a_metric_that_goes_wrong_fails_its_own_measurer_by_name() {
    let limits = Limits { time: Duration::from_secs(1), ..Limits::default() };
    let sandbox = Sandbox::new(limits).unwrap();
    let metric = sandbox.compile(&built("probe-metric")).unwrap();
    let mut bystander = metric.measurer("tested", Some(r#"{"scale":-2}"#), "bob").unwrap();
    let mut assert_unharmed = || {
        let mut distances = Vec::new();
        bystander.distances(&[0.0, 0.0], &[3.0, 4.0], &mut distances).unwrap();
        assert_eq!(distances, [-10.0]);
    };
    for (fault, cause) in [
        ("trap", "panicked at"),
        ("nan", "returned NaN"),
        ("error", "told to fail"),
        // Which also takes the bystander past the time limit, had that counted from its start.
        ("spin", "passed the time limit of 1s"),
    ] {
        let config = json!({"fault": fault, "at": 13});
        assert_unharmed();
        assert_blamed(measure(&metric, &config, &[0.0], &[1.0, 13.0]), cause);
        assert_eq!(measure(&metric, &config, &[0.0], &[1.0]), Ok(vec![1.0]));
    }
    assert_unharmed();
    let usage = sandbox.journal().usage()["tested"];
    assert_eq!((usage.calls, usage.errors), (8, 4));
}

#[test]
fn a_plugin_of_one_kind_cannot_be_used_as_another() {
    let metric = SANDBOX.compile(&built("haversine")).unwrap();
    let error = Table::default().call(&metric, "distances", Json::Null).unwrap_err();
    assert!(error.message().contains("is a metric"), "{error}");
    let error = measure(&COUNTER, &Json::Null, &[0.0], &[0.0]).unwrap_err();
    assert!(error.message().contains("is no metric"), "{error}");
}
