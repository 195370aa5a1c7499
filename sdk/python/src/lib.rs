//! The native half of the Python package, which is `foreshore._native`.
//!
//! Every request is a `Task` that Python drives, by blocking on it or from an event
//! loop. So no thread of Foreshore's ever enters the interpreter, which may be shutting down.
//!
//! This crate also avoids calling code written in Python, which may release the GIL. A daemon thread
//! that takes the GIL back while the interpreter exits is unwound, and that aborts in a Rust frame.

mod arguments;
mod errors;
mod events;
mod handle;
mod item;
mod keywords;
mod process;
mod requests;
mod task;
mod tokens;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::arguments::{FunctionCall, Operation, Operations, Scan, VectorSearch};
    #[pymodule_export]
    use crate::errors::set_errors;
    #[pymodule_export]
    use crate::events::Events;
    #[pymodule_export]
    use crate::handle::{Handle, connect, login, share, sign_in, wipe};
    #[pymodule_export]
    use crate::item::Item;
    #[pymodule_export]
    use crate::keywords::option_kinds;
    #[pymodule_export]
    use crate::task::{Task, WakeQueue};
    #[pymodule_export]
    use crate::tokens::{SignIn, TokenRequest, TokenRequests, prepare_sign_in};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
