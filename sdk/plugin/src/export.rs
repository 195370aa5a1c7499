//! What `functions!`, `policy!` and `metric!` expand to.

use std::any::Any;
use std::cell::RefCell;
use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use crate::bindings::exports::foreshore::plugin::functions::Guest as Functions;
pub use crate::metric_bindings::exports::foreshore::plugin::metric::Guest as Metric;
pub use crate::policy_bindings::exports::foreshore::plugin::policy::{Guest as Policy, Subject};
use crate::transaction::parse_config;
use crate::{Record, Timestamp, Transaction, backend};

/// Makes the crate a plugin with these functions, each called by its Rust name.
///
/// Each is a `fn(&Transaction, A) -> Result<R, E>`, where `A` is `Deserialize`, `R` is `Serialize`
/// and `E` is `Display`. Use it once, in a crate whose `crate-type` is `["cdylib"]`.
///
/// With a type first, as in `functions!(config: Settings; sell, stock)`, a deploy is refused unless
/// its config can be read as that type.
#[macro_export]
macro_rules! functions {
    ($($function:ident),+ $(,)?) => {
        $crate::functions!(config: $crate::export::AnyConfig; $($function),+);
    };
    (config: $config:ty; $($function:ident),+ $(,)?) => {
        const _: () = {
            use ::std::{result::Result, string::String, vec::Vec};

            struct Exported;

            impl $crate::export::Functions for Exported {
                fn names() -> Vec<String> {
                    [$($crate::export::name(stringify!($function))),+].map(String::from).into()
                }

                fn check_config() -> Result<(), String> {
                    $crate::export::config::<$config>().map(drop)
                }

                fn call(name: String, argument: String) -> Result<String, String> {
                    $(if name == $crate::export::name(stringify!($function)) {
                        return $crate::export::run($function, &argument);
                    })+
                    Err(format!("there is no function {name:?}"))
                }
            }

            #[cfg(target_arch = "wasm32")]
            $crate::bindings::export_plugin!(Exported with_types_in $crate::bindings);

            // Nothing is exported from a native build, where the functions would seem unused.
            let _ = <Exported as $crate::export::Functions>::call;
        };
    };
}

/// Makes the crate a compaction policy.
///
/// It is a `fn(&Record, C) -> Result<(), E>`, where `E` is `Display` and `C` is `Deserialize`. `C`
/// is the config, and a deploy is refused unless its config can be read as one; `()` takes none.
/// Use it once, in a crate whose `crate-type` is `["cdylib"]`.
#[macro_export]
macro_rules! policy {
    ($policy:path) => {
        const _: () = {
            use ::std::{option::Option, result::Result, string::String};

            struct Exported;

            impl $crate::export::Policy for Exported {
                fn check_config() -> Result<(), String> {
                    $crate::export::check_config_of($policy)
                }

                fn compact(
                    subject: $crate::export::Subject,
                ) -> Result<Option<$crate::Timestamp>, String> {
                    $crate::export::compact($policy, subject)
                }
            }

            #[cfg(target_arch = "wasm32")]
    $crate::policy_bindings::export_policy!(Exported with_types_in $crate::policy_bindings);

            // Nothing is exported from a native build, where the policy would seem unused.
            let _ = <Exported as $crate::export::Policy>::compact;
        };
    };
}

/// Makes the crate a similarity metric.
///
/// It is a `fn(&C, &[f32], &[f32]) -> Result<f32, E>`, where `E` is `Display` and `C` is
/// `Deserialize`. It gives the distance between two vectors of the same length: smaller is nearer,
/// and NaN is an error. `C` is the config, which is parsed once for many calls, and a deploy is
/// refused unless its config can be read as one; `()` takes none.
///
/// ```
/// fn manhattan(_config: &(), a: &[f32], b: &[f32]) -> foreshore_plugin::Result<f32> {
///     Ok(a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum())
/// }
///
/// foreshore_plugin::metric!(manhattan);
/// ```
#[macro_export]
macro_rules! metric {
    ($metric:path) => {
        const _: () = {
            use ::std::{result::Result, string::String, vec::Vec};

            struct Exported;

            impl $crate::export::Metric for Exported {
                fn check_config() -> Result<(), String> {
                    $crate::export::distances($metric, &[0.0], &[]).map(drop)
                }

                fn distances(query: Vec<f32>, points: Vec<f32>) -> Result<Vec<f32>, String> {
                    $crate::export::distances($metric, &query, &points)
                }
            }

            #[cfg(target_arch = "wasm32")]
    $crate::metric_bindings::export_metric!(Exported with_types_in $crate::metric_bindings);

            // Nothing is exported from a native build, where the metric would seem unused.
            let _ = <Exported as $crate::export::Metric>::distances;
        };
    };
}

pub type AnyConfig = serde::de::IgnoredAny;

/// The name that a function with this identifier is called by.
pub fn name(identifier: &str) -> &str {
    identifier.trim_start_matches("r#")
}

pub fn config<C: DeserializeOwned>() -> Result<C, String> {
    parse_config(backend::Backend::begin().config())
}

pub fn run<A: DeserializeOwned, R: Serialize, E: Display>(
    function: impl FnOnce(&Transaction, A) -> Result<R, E>,
    argument: &str,
) -> Result<String, String> {
    let transaction = Transaction(backend::Backend::begin());
    let argument =
        serde_json::from_str(argument).map_err(|cause| format!("bad argument: {cause}"))?;
    let result = function(&transaction, argument).map_err(|error| error.to_string())?;
    serde_json::to_string(&result).map_err(|cause| format!("the result cannot be JSON: {cause}"))
}

pub fn check_config_of<C: DeserializeOwned, E>(
    _policy: impl FnOnce(&Record, C) -> Result<(), E>,
) -> Result<(), String> {
    config::<C>().map(drop)
}

pub fn compact<C: DeserializeOwned, E: Display>(
    policy: impl FnOnce(&Record, C) -> Result<(), E>,
    subject: Subject,
) -> Result<Option<Timestamp>, String> {
    let (config, record) = (config()?, Record::new(subject));
    policy(&record, config).map_err(|error| error.to_string())?;
    Ok(record.next_look())
}

/// With no points, it only reads the config.
pub fn distances<C: DeserializeOwned + 'static, E: Display>(
    metric: impl Fn(&C, &[f32], &[f32]) -> Result<f32, E>,
    query: &[f32],
    points: &[f32],
) -> Result<Vec<f32>, String> {
    thread_local! {
        // A static cannot be of a generic type.
        static CONFIG: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
    }
    CONFIG.with_borrow_mut(|kept| {
        let config = match kept {
            Some(config) => config,
            None => kept.insert(Box::new(config::<C>()?)),
        };
        let config = config.downcast_ref().expect("a plugin is one metric");
        let mut distances = Vec::with_capacity(points.len() / query.len());
        for point in points.chunks_exact(query.len()) {
            distances.push(metric(config, query, point).map_err(|error| error.to_string())?);
        }
        Ok(distances)
    })
}
