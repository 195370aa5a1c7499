//! What time does to a running system: certificates run out, disks fill, and files rot.

mod disks;
mod large_values;
mod rot;
mod state_file;
mod trust;

use std::fs;
use std::path::{Path, PathBuf};

use foreshore::{ErrorKind, Grant, Put, Role};
use foreshore_tests::{Cli, Process, eventually};

use crate::scene::*;
