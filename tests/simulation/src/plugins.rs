//! The real components that a run calls, compiled once for all runs.

use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fs};

use foreshore_engine::{Checked, Plugins};
use foreshore_model::Scopes;
use foreshore_model::catalog::PluginSettings;
use tempfile::TempDir;

use crate::validation::UNIQUE;

/// How many items of each record the policy keeps.
pub const KEPT: usize = 2;

#[derive(Clone)]
pub struct Components {
    pub(crate) plugins: Arc<Plugins>,
    pub(crate) checked: Vec<Checked>,
    _cache: Arc<TempDir>,
}

impl Components {
    /// From the folder that `./x` builds them in.
    pub fn load() -> Self {
        let dir = PathBuf::from(env::var_os("FORESHORE_PLUGINS").expect("run this through ./x"));
        let cache = tempfile::tempdir().unwrap();
        let plugins = Plugins::new(cache.path()).unwrap();
        let check = |(name, config): (&str, Option<String>)| {
            let component = fs::read(dir.join(format!("{name}.wasm"))).unwrap();
            let (read, write) = (Scopes::all(), Scopes::all());
            let settings = PluginSettings { read, write, as_owner: name == UNIQUE, config };
            plugins.check(name, component.into(), settings).unwrap()
        };
        let checked = [
            ("counter", None),
            ("keep-latest", Some(format!(r#"{{"count":{KEPT}}}"#))),
            (UNIQUE, Some(r#"{"field":"n"}"#.into())),
        ]
        .map(check);
        Self { plugins: Arc::new(plugins), checked: checked.into(), _cache: Arc::new(cache) }
    }
}
