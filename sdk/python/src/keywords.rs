//! Keyword arguments. The Python half asks [`option_kinds`] what each takes, and passes it as bytes.

use std::collections::BTreeMap;

use foreshore_bindings::keywords::{self, Kinds, Language};
use pyo3::prelude::*;

pub type Keywords = Vec<(String, Vec<u8>)>;

pub fn named(given: Keywords) -> keywords::Keywords {
    keywords::Keywords { language: Language::Python, given }
}

/// For each method, the kind of value that each keyword takes.
#[pyfunction]
pub fn option_kinds() -> BTreeMap<&'static str, Kinds> {
    keywords::option_kinds(Language::Python)
}
