use foreshore_plugin::Result;
use serde::Deserialize;

/// What `plugin deploy --config` must give.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    /// The most that one dimension can add, so that an outlier does not decide alone.
    cap: f32,
}

/// How far apart two vectors of the same length are. Smaller is nearer.
fn capped_manhattan(config: &Config, a: &[f32], b: &[f32]) -> Result<f32> {
    Ok(a.iter().zip(b).map(|(a, b)| (a - b).abs().min(config.cap)).sum())
}

foreshore_plugin::metric!(capped_manhattan);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_counts_no_more_than_the_cap() {
        let distance = capped_manhattan(&Config { cap: 10.0 }, &[0.0, 0.0], &[1.0, 900.0]);
        assert_eq!(distance.unwrap(), 11.0);
    }
}
