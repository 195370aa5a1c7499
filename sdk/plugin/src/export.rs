//! What [`functions!`](crate::functions) and [`policy!`](crate::policy) expand to.

use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use crate::bindings::exports::foreshore::plugin::functions::Guest as Functions;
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
