//! The leader's handlers for requests that change the state.
//!
//! Each does its slow or fallible work first, on a view, and then submits a short job to the
//! sequencer. The job checks again whatever may have changed meanwhile, and commits.

pub(crate) mod admin;
pub(crate) mod calls;
pub(crate) mod deliveries;
mod members;
mod shared_grants;
mod tokens;
mod validation;
pub(crate) mod writes;
