//! What [`functions!`](crate::functions) expands to.

use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use crate::bindings::exports::foreshore::plugin::functions::Guest;
use crate::{Transaction, backend};

/// Makes the crate a plugin with these functions, each called by its Rust name.
///
/// Each is a `fn(&Transaction, A) -> Result<R, E>`, where `A` is `Deserialize`, `R` is `Serialize`
/// and `E` is `Display`. Use it once, in a crate whose `crate-type` is `["cdylib"]`.
#[macro_export]
macro_rules! functions {
    ($($function:ident),+ $(,)?) => {
        const _: () = {
            use ::std::{result::Result, string::String, vec::Vec};

            struct Exported;

            impl $crate::export::Guest for Exported {
                fn names() -> Vec<String> {
                    [$($crate::export::name(stringify!($function))),+].map(String::from).into()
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
            let _ = <Exported as $crate::export::Guest>::call;
        };
    };
}

/// The name that a function with this identifier is called by.
pub fn name(identifier: &str) -> &str {
    identifier.trim_start_matches("r#")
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
