//! The versions of the WIT package `foreshore:plugin` that this host speaks.
//!
//! Each version is a module that translates between its generated types and a [`Session`]. Their
//! imports have distinct names and share one linker; a component's exports say which it was built
//! for. To add a version, add its module, a line in [`linker`] and a variant of [`Exports`].

mod v0_1;

use wasmtime::component::{InstancePre, Linker};
use wasmtime::{Engine, Result, Store, bail};

use crate::session::Session;

pub(crate) fn linker(engine: &Engine) -> Result<Linker<Session>> {
    let mut linker = Linker::new(engine);
    v0_1::link(&mut linker)?;
    Ok(linker)
}

/// The way into a linked component. Each method makes a new instance in the store it is given.
pub(crate) enum Exports {
    V0_1(v0_1::Exports),
}

impl Exports {
    pub fn find(linked: InstancePre<Session>) -> Result<Self> {
        let component = linked.component().component_type();
        let names: Vec<_> =
            component.exports(linked.engine()).map(|(name, _)| name.to_owned()).collect();
        if names.iter().any(|name| name.starts_with(v0_1::FUNCTIONS)) {
            return v0_1::Exports::new(linked).map(Self::V0_1);
        }
        let found = if names.is_empty() { "nothing".into() } else { names.join(", ") };
        bail!("it must export {}x, and exports {found}", v0_1::FUNCTIONS)
    }

    pub fn names(&self, store: &mut Store<Session>) -> Result<Vec<String>> {
        match self {
            Self::V0_1(exports) => exports.names(store),
        }
    }

    /// The inner error is the function's own.
    pub fn call(
        &self,
        store: &mut Store<Session>,
        name: &str,
        argument: &str,
    ) -> Result<Result<String, String>> {
        match self {
            Self::V0_1(exports) => exports.call(store, name, argument),
        }
    }
}
