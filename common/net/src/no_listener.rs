//! Takes the place of the listener in a browser, which cannot listen.

/// There is never one.
#[derive(Debug)]
pub enum Listener {}
