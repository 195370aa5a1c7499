//! The versions of the WIT package `foreshore:plugin` that this host supports.
//!
//! Each version is a module that translates between its generated types and a [`Session`]. Their
//! imports have distinct names and share one linker; a component's exports say which it was built
//! for. To add a version, add its module, a line in [`linker`], its number in [`check_version`] and
//! variants of [`Exports`] and [`Instantiated`].

mod common;
mod v0_1;
mod v0_2;

use foreshore_model::Timestamp;
use foreshore_model::plugin::PluginKind;
use wasmtime::component::{Component, InstancePre, Linker};
use wasmtime::{Engine, Result, Store, bail};

use crate::call::Subject;
use crate::session::{Returned, Session};

pub(crate) fn linker(engine: &Engine) -> Result<Linker<Session>> {
    let mut linker = Linker::new(engine);
    v0_1::link(&mut linker)?;
    v0_2::link(&mut linker)?;
    Ok(linker)
}

/// Fails if the component names a version of the package that this host lacks.
pub(crate) fn check_version(engine: &Engine, component: &Component) -> Result<()> {
    let (known, component) = ([v0_1::VERSION, v0_2::VERSION], component.component_type());
    let is_unknown = |name: &&str| {
        let ours = name.strip_prefix("foreshore:plugin/").and_then(|rest| rest.split_once('@'));
        ours.is_some_and(|(_, version)| !known.iter().any(|it| version.starts_with(it)))
    };
    let exports = component.exports(engine).map(|(name, _)| name);
    let imports = component.imports(engine).map(|(name, _)| name);
    if let Some(name) = exports.chain(imports).find(is_unknown) {
        bail!("it uses {name}, and this node has only {}x; upgrade the node", known.join("x and "));
    }
    Ok(())
}

/// A linked component, ready to be instantiated.
pub(crate) enum Exports {
    FunctionsV0_1(v0_1::FunctionPluginPre<Session>),
    FunctionsV0_2(v0_2::FunctionPluginPre<Session>),
    PolicyV0_1(v0_1::PolicyPluginPre<Session>),
    MetricV0_1(v0_1::MetricPluginPre<Session>),
}

/// The exports of one instance. Each method takes the store that the instance was made in.
pub(crate) enum Instantiated {
    FunctionsV0_1(v0_1::FunctionPlugin),
    FunctionsV0_2(v0_2::FunctionPlugin),
    PolicyV0_1(v0_1::PolicyPlugin),
    MetricV0_1(v0_1::MetricPlugin),
}

impl Exports {
    pub fn find(linked: InstancePre<Session>) -> Result<Self> {
        let (component, engine) = (linked.component().component_type(), linked.engine().clone());
        let exports: Vec<_> = component.exports(&engine).map(|(name, _)| name).collect();
        let kinds = [v0_2::FUNCTIONS, v0_1::FUNCTIONS, v0_1::POLICY, v0_1::METRIC];
        let found = match kinds.map(|kind| exports.iter().any(|name| name.starts_with(kind))) {
            [true, false, false, false] => {
                Self::FunctionsV0_2(v0_2::FunctionPluginPre::new(linked)?)
            }
            [false, true, false, false] => {
                Self::FunctionsV0_1(v0_1::FunctionPluginPre::new(linked)?)
            }
            [false, false, true, false] => Self::PolicyV0_1(v0_1::PolicyPluginPre::new(linked)?),
            [false, false, false, true] => Self::MetricV0_1(v0_1::MetricPluginPre::new(linked)?),
            _ => {
                let found = if exports.is_empty() { "nothing".into() } else { exports.join(", ") };
                bail!("it must export one of {}x, and exports {found}", kinds.join("x, "))
            }
        };
        let foreign: &[&str] = match found.kind() {
            PluginKind::Function => &[v0_1::COMPACTION],
            PluginKind::Policy => &[v0_1::TRANSACTION, v0_2::TRANSACTION],
            _ => &[v0_1::COMPACTION, v0_1::TRANSACTION, v0_2::TRANSACTION],
        };
        let mut imports = component.imports(&engine).map(|(name, _)| name);
        if let Some(name) = imports.find(|name| foreign.iter().any(|it| name.starts_with(it))) {
            bail!("it imports {name}, which a {} plugin cannot use", found.kind());
        }
        Ok(found)
    }

    pub fn kind(&self) -> PluginKind {
        match self {
            Self::FunctionsV0_1(_) | Self::FunctionsV0_2(_) => PluginKind::Function,
            Self::PolicyV0_1(_) => PluginKind::Policy,
            Self::MetricV0_1(_) => PluginKind::Metric,
        }
    }

    pub fn instantiate(&self, store: &mut Store<Session>) -> Result<Instantiated> {
        match self {
            Self::FunctionsV0_1(pre) => pre.instantiate(store).map(Instantiated::FunctionsV0_1),
            Self::FunctionsV0_2(pre) => pre.instantiate(store).map(Instantiated::FunctionsV0_2),
            Self::PolicyV0_1(pre) => pre.instantiate(store).map(Instantiated::PolicyV0_1),
            Self::MetricV0_1(pre) => pre.instantiate(store).map(Instantiated::MetricV0_1),
        }
    }
}

impl Instantiated {
    pub fn names(&self, store: &mut Store<Session>) -> Result<Vec<String>> {
        match self {
            Self::FunctionsV0_1(it) => it.foreshore_plugin_functions().call_names(store),
            Self::FunctionsV0_2(it) => it.foreshore_plugin_functions().call_names(store),
            _ => Ok(Vec::new()),
        }
    }

    pub fn check_config(&self, store: &mut Store<Session>) -> Returned<()> {
        match self {
            Self::FunctionsV0_1(it) => it.foreshore_plugin_functions().call_check_config(store),
            Self::FunctionsV0_2(it) => it.foreshore_plugin_functions().call_check_config(store),
            Self::PolicyV0_1(it) => it.foreshore_plugin_policy().call_check_config(store),
            Self::MetricV0_1(it) => it.foreshore_plugin_metric().call_check_config(store),
        }
    }

    pub fn call(&self, store: &mut Store<Session>, name: &str, argument: &str) -> Returned<String> {
        match self {
            Self::FunctionsV0_1(it) => {
                it.foreshore_plugin_functions().call_call(store, name, argument)
            }
            Self::FunctionsV0_2(it) => {
                it.foreshore_plugin_functions().call_call(store, name, argument)
            }
            _ => bail!("it has no functions"),
        }
    }

    pub fn compact(
        &self,
        store: &mut Store<Session>,
        subject: &Subject,
    ) -> Returned<Option<Timestamp>> {
        match self {
            Self::PolicyV0_1(policy) => policy.compact(store, subject),
            _ => bail!("it is no policy"),
        }
    }

    pub fn distances(
        &self,
        store: &mut Store<Session>,
        query: &[f32],
        points: &[f32],
    ) -> Returned<Vec<f32>> {
        match self {
            Self::MetricV0_1(it) => {
                it.foreshore_plugin_metric().call_distances(store, query, points)
            }
            _ => bail!("it is no metric"),
        }
    }
}
