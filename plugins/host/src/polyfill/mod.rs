//! What a browser's WebAssembly engine lacks for running a plugin, in plain Rust.
//!
//! A browser runs only core modules, and can neither interrupt one nor bound its memory. So [`plan`]
//! takes a component apart into its modules, [`metering`] rewrites each to report the time and memory
//! that it uses, and [`abi`] moves values in and out of their memory.
//!
//! Nothing here checks a component's types against the contract, which the core did before it deployed
//! it. Containment does not depend on that: a wrong type gives wrong values, from the plugin's own memory.

pub(crate) mod abi;
pub(crate) mod metering;
pub(crate) mod plan;
#[cfg(test)]
mod tests;
