//! The versions of the WIT package `foreshore:plugin` that this host supports.
//!
//! Each version is a module that translates between its types and a [`Session`](crate::session::Session).
//! Their imports have distinct names, and a component's exports say which it was built for. To add a
//! version, add its module, its number in [`check_version`], its [`World`], and its types in each back
//! end's `bindings`.

mod common;
pub(crate) mod v0_1;
pub(crate) mod v0_2;

use foreshore_model::plugin::PluginKind;

use crate::backend::{Result, bail};

/// Fails if one of these interfaces is of a version of the package that this host lacks.
pub(crate) fn check_version<'a>(names: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let known = [v0_1::VERSION, v0_2::VERSION];
    let is_unknown = |name: &&str| {
        let ours = name.strip_prefix("foreshore:plugin/").and_then(|rest| rest.split_once('@'));
        ours.is_some_and(|(_, version)| !known.iter().any(|it| version.starts_with(it)))
    };
    if let Some(name) = names.into_iter().find(is_unknown) {
        bail!("it uses {name}, and this node has only {}x; upgrade the node", known.join("x and "));
    }
    Ok(())
}

/// The WIT world that a component was built for.
#[derive(Clone, Copy)]
pub(crate) enum World {
    FunctionsV0_1,
    FunctionsV0_2,
    PolicyV0_1,
    MetricV0_1,
}

impl World {
    pub fn of(imports: &[&str], exports: &[&str]) -> Result<Self> {
        let all = [Self::FunctionsV0_2, Self::FunctionsV0_1, Self::PolicyV0_1, Self::MetricV0_1];
        let is_exported = |it: &Self| exports.iter().any(|name| name.starts_with(it.interface()));
        let mut exported = all.into_iter().filter(is_exported);
        let (Some(world), None) = (exported.next(), exported.next()) else {
            let wanted = all.map(Self::interface).join("x, ");
            let found = if exports.is_empty() { "nothing".into() } else { exports.join(", ") };
            bail!("it must export one of {wanted}x, and exports {found}");
        };
        let foreign: &[&str] = match world.kind() {
            PluginKind::Function => &[v0_1::COMPACTION],
            PluginKind::Policy => &[v0_1::TRANSACTION, v0_2::TRANSACTION],
            _ => &[v0_1::COMPACTION, v0_1::TRANSACTION, v0_2::TRANSACTION],
        };
        let is_foreign = |name: &&&str| foreign.iter().any(|it| name.starts_with(it));
        if let Some(name) = imports.iter().find(is_foreign) {
            bail!("it imports {name}, which a {} plugin cannot use", world.kind());
        }
        Ok(world)
    }

    /// The interface that it exports, up to its patch number.
    pub fn interface(self) -> &'static str {
        match self {
            Self::FunctionsV0_1 => v0_1::FUNCTIONS,
            Self::FunctionsV0_2 => v0_2::FUNCTIONS,
            Self::PolicyV0_1 => v0_1::POLICY,
            Self::MetricV0_1 => v0_1::METRIC,
        }
    }

    pub fn kind(self) -> PluginKind {
        match self {
            Self::FunctionsV0_1 | Self::FunctionsV0_2 => PluginKind::Function,
            Self::PolicyV0_1 => PluginKind::Policy,
            Self::MetricV0_1 => PluginKind::Metric,
        }
    }
}
