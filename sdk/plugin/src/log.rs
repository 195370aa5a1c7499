use crate::{Level, backend};

/// Writes a line to the log of the node that runs the plugin.
pub fn log(level: Level, message: impl std::fmt::Display) {
    backend::log(level, &message.to_string());
}
