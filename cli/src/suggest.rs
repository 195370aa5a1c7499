//! What the user may have meant by a name that does not exist.

use clap::ArgMatches;
use foreshore::{Db, Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Namespace,
    Plugin,
    Member,
    SharedGrant,
    Sink,
    /// Of the plugin that the line names.
    Function,
}

/// The existing things that a command line names.
#[derive(Debug, Default)]
pub struct Named(Vec<(Kind, String)>);

impl Named {
    pub fn in_line(matches: &ArgMatches) -> Self {
        let Some((command, given)) = matches.subcommand() else { return Self::default() };
        let (action, given) = given.subcommand().unwrap_or(("", given));
        let arguments: &[_] = match (command, action) {
            ("call", _) => &[("plugin", Kind::Plugin), ("function", Kind::Function)],
            ("plugin", "logs" | "rollback" | "remove") => &[("name", Kind::Plugin)],
            ("sink", "dead" | "replay" | "drop") => &[("name", Kind::Sink)],
            ("member", _) => &[("name", Kind::Member), ("grant", Kind::SharedGrant)],
            ("invite" | "token", _) => &[("grant", Kind::SharedGrant)],
            ("grant", "show" | "remove") => &[("name", Kind::SharedGrant)],
            ("ns", "create") => &[("policy", Kind::Plugin)],
            _ => &[("ns", Kind::Namespace), ("scope", Kind::Namespace), ("policy", Kind::Plugin)],
        };
        let named = arguments.iter().filter_map(|(id, kind)| {
            let word = given.try_get_raw(id).ok()??.next()?.to_str()?;
            Some((*kind, word.split('/').next()?.to_owned()))
        });
        Self(named.collect())
    }

    /// Adds a suggestion to an error about one of them. It asks as the user, and so tells them of
    /// nothing outside their grant.
    pub async fn explain(&self, error: Error, db: &Db) -> Error {
        if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Denied) {
            return error;
        }
        let is_quoted = |(_, name): &&(_, String)| error.message().contains(&format!("\"{name}"));
        for (kind, name) in self.0.iter().filter(is_quoted) {
            let known = self.known(*kind, db).await.unwrap_or_default();
            if let Some(meant) =
                nearest(name, known.iter().map(String::as_str)).filter(|it| it != name)
            {
                return Error::new(error.kind(), format!("{error}\ndid you mean {meant:?}?"));
            }
        }
        error
    }

    async fn known(&self, kind: Kind, db: &Db) -> Option<Vec<String>> {
        Some(match kind {
            Kind::Namespace => db.namespaces().await.ok()?.into_iter().map(|it| it.name).collect(),
            Kind::Member => db.members().await.ok()?.into_iter().map(|it| it.name).collect(),
            Kind::SharedGrant => {
                db.shared_grants().await.ok()?.into_iter().map(|it| it.name).collect()
            }
            Kind::Sink => db.sinks().await.ok()?.into_iter().map(|it| it.settings.name).collect(),
            Kind::Plugin => db.plugins().await.ok()?.into_iter().map(|it| it.name).collect(),
            Kind::Function => {
                let mut plugins = db.plugins().await.ok()?.into_iter();
                plugins.find(|it| self.0.contains(&(Kind::Plugin, it.name.clone())))?.functions
            }
        })
    }
}

/// The name with the smallest edit distance from `typed`, if that distance is small.
pub fn nearest<'a>(typed: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let (lower, most) = (typed.to_lowercase(), (typed.chars().count() / 3).max(1));
    let distances =
        names.map(|name| (strsim::osa_distance(&lower, &name.to_lowercase()), name != typed, name));
    distances.filter(|(distance, ..)| *distance <= most).min().map(|(.., name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_near_name_is_suggested() {
        let meant = |typed| nearest(typed, ["Stock", "stock", "prices", "sales"].into_iter());
        assert_eq!(
            ["pirces", "SALES", "stock", "orders"].map(meant),
            [Some("prices"), Some("sales"), Some("stock"), None]
        );
    }
}
