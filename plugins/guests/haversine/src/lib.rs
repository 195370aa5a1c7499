//! The great-circle distance in km between places given as `[latitude, longitude]` in degrees.

use foreshore_plugin::Result;

/// The Earth's mean radius.
const RADIUS_KM: f64 = 6371.0088;

fn haversine(_config: &(), a: &[f32], b: &[f32]) -> Result<f32> {
    let (&[lat_a, lon_a], &[lat_b, lon_b]) = (a, b) else {
        let dimensions = a.len();
        return Err(format!("a place is [lat, lon], and this has {dimensions} dimensions").into());
    };
    let [lat_a, lon_a, lat_b, lon_b] =
        [lat_a, lon_a, lat_b, lon_b].map(|it| f64::from(it).to_radians());
    let hav = |angle: f64| (angle / 2.0).sin().powi(2);
    let of_arc = hav(lat_b - lat_a) + lat_a.cos() * lat_b.cos() * hav(lon_b - lon_a);
    // Rounding can take it just out of range, where the root or the arcsine would be NaN.
    Ok((2.0 * RADIUS_KM * of_arc.clamp(0.0, 1.0).sqrt().asin()) as f32)
}

foreshore_plugin::metric!(haversine);
