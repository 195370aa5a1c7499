//! Wasmtime's generated bindings for each world of the contract. All share one linker.

use foreshore_model::Timestamp;
use foreshore_model::plugin::PluginKind;
use wasmtime::component::{Component, HasSelf, InstancePre, Linker};
use wasmtime::{Engine, Result, bail};

use self::policy_v0_1::foreshore::plugin::compaction;
use super::Store;
use crate::call::Subject;
use crate::contract::World;
use crate::session::{Returned, Session};

pub(crate) mod v0_1 {
    wasmtime::component::bindgen!({
        path: "wit/0.1",
        world: "function-plugin",
        imports: { default: trappable },
    });

    pub(crate) use self::foreshore::plugin::{runtime, transaction};
}

pub(crate) mod policy_v0_1 {
    wasmtime::component::bindgen!({
        path: "wit/0.1",
        world: "policy-plugin",
        imports: { default: trappable },
        with: {
            "foreshore:plugin/runtime": crate::native::bindings::v0_1::foreshore::plugin::runtime,
        },
    });
}

pub(crate) mod metric_v0_1 {
    wasmtime::component::bindgen!({
        path: "wit/0.1",
        world: "metric-plugin",
        imports: { default: trappable },
        with: {
            "foreshore:plugin/runtime": crate::native::bindings::v0_1::foreshore::plugin::runtime,
        },
    });
}

pub(crate) mod v0_2 {
    wasmtime::component::bindgen!({
        path: "wit/0.2",
        world: "function-plugin",
        imports: { default: trappable },
    });

    pub(crate) use self::foreshore::plugin::{runtime, transaction};
}

pub(super) fn linker(engine: &Engine) -> Result<Linker<Session>> {
    let mut linker = Linker::<Session>::new(engine);
    v0_1::FunctionPlugin::add_to_linker::<_, HasSelf<_>>(&mut linker, |session| session)?;
    compaction::add_to_linker::<_, HasSelf<_>>(&mut linker, |session| session)?;
    v0_2::FunctionPlugin::add_to_linker::<_, HasSelf<_>>(&mut linker, |session| session)?;
    Ok(linker)
}

/// A linked component, ready to be instantiated.
pub(crate) enum Exports {
    FunctionsV0_1(v0_1::FunctionPluginPre<Session>),
    FunctionsV0_2(v0_2::FunctionPluginPre<Session>),
    PolicyV0_1(policy_v0_1::PolicyPluginPre<Session>),
    MetricV0_1(metric_v0_1::MetricPluginPre<Session>),
}

/// The exports of one instance. Each method takes the store that the instance was made in.
pub(crate) enum Instantiated {
    FunctionsV0_1(v0_1::FunctionPlugin),
    FunctionsV0_2(v0_2::FunctionPlugin),
    PolicyV0_1(policy_v0_1::PolicyPlugin),
    MetricV0_1(metric_v0_1::MetricPlugin),
}

impl Exports {
    pub fn new(linked: InstancePre<Session>, world: World) -> Result<Self> {
        Ok(match world {
            World::FunctionsV0_1 => Self::FunctionsV0_1(v0_1::FunctionPluginPre::new(linked)?),
            World::FunctionsV0_2 => Self::FunctionsV0_2(v0_2::FunctionPluginPre::new(linked)?),
            World::PolicyV0_1 => Self::PolicyV0_1(policy_v0_1::PolicyPluginPre::new(linked)?),
            World::MetricV0_1 => Self::MetricV0_1(metric_v0_1::MetricPluginPre::new(linked)?),
        })
    }

    pub fn code(&self) -> &Component {
        match self {
            Self::FunctionsV0_1(pre) => pre.instance_pre().component(),
            Self::FunctionsV0_2(pre) => pre.instance_pre().component(),
            Self::PolicyV0_1(pre) => pre.instance_pre().component(),
            Self::MetricV0_1(pre) => pre.instance_pre().component(),
        }
    }

    pub fn kind(&self) -> PluginKind {
        match self {
            Self::FunctionsV0_1(_) | Self::FunctionsV0_2(_) => PluginKind::Function,
            Self::PolicyV0_1(_) => PluginKind::Policy,
            Self::MetricV0_1(_) => PluginKind::Metric,
        }
    }

    pub fn instantiate(&self, store: &mut Store) -> Result<Instantiated> {
        match self {
            Self::FunctionsV0_1(pre) => pre.instantiate(store).map(Instantiated::FunctionsV0_1),
            Self::FunctionsV0_2(pre) => pre.instantiate(store).map(Instantiated::FunctionsV0_2),
            Self::PolicyV0_1(pre) => pre.instantiate(store).map(Instantiated::PolicyV0_1),
            Self::MetricV0_1(pre) => pre.instantiate(store).map(Instantiated::MetricV0_1),
        }
    }
}

impl Instantiated {
    pub fn names(&self, store: &mut Store) -> Result<Vec<String>> {
        match self {
            Self::FunctionsV0_1(it) => it.foreshore_plugin_functions().call_names(store),
            Self::FunctionsV0_2(it) => it.foreshore_plugin_functions().call_names(store),
            _ => Ok(Vec::new()),
        }
    }

    pub fn check_config(&self, store: &mut Store) -> Returned<()> {
        match self {
            Self::FunctionsV0_1(it) => it.foreshore_plugin_functions().call_check_config(store),
            Self::FunctionsV0_2(it) => it.foreshore_plugin_functions().call_check_config(store),
            Self::PolicyV0_1(it) => it.foreshore_plugin_policy().call_check_config(store),
            Self::MetricV0_1(it) => it.foreshore_plugin_metric().call_check_config(store),
        }
    }

    pub fn call(&self, store: &mut Store, name: &str, argument: &str) -> Returned<String> {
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

    pub fn compact(&self, store: &mut Store, subject: &Subject) -> Returned<Option<Timestamp>> {
        match self {
            Self::PolicyV0_1(policy) => policy.compact(store, subject),
            _ => bail!("it is no policy"),
        }
    }

    pub fn distances(
        &self,
        store: &mut Store,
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
