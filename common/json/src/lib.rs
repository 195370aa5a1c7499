//! What the command, the HTTP API and the Python and JavaScript packages share: the options that
//! they take, and the JSON form of each result.
//!
//! Stored values are spliced in as text and never parsed, which keeps them byte for byte. The form
//! of an item itself is in [`foreshore_model::item_json`], since an edge writes it too.

pub mod changes;
pub mod fields;
pub mod live;
mod operation;
#[cfg(feature = "options")]
pub mod options;
pub mod reports;
pub mod results;

pub use operation::Operation;
