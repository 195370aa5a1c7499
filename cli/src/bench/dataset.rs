//! Creates the benchmark's data apart from all other data, and removes it afterwards.
//!
//! YCSB's records are the items of one record here. That lets a scan start at any key, and lets
//! one range delete remove them all, leaving a single tombstone.

use foreshore::admin::NewNamespace;
use foreshore::{Db, DeleteRange, Error, ErrorKind, Expiry, Mode, Namespace, Put, Query};
use foreshore::{Result, Role, Scope, Write};
use futures::TryStreamExt;

use super::values::Key;

const RECORD: &str = "ycsb";

pub struct Dataset {
    pub ns: String,
    pub id: String,
    pub mode: Mode,
    owns_namespace: bool,
    /// Overrides the namespace's TTL, under which records would vanish during the run.
    expiry: Option<Expiry>,
}

impl Dataset {
    /// Picks a fresh name, within `scope` if there is one. Nothing is written yet.
    pub async fn choose(db: &Db, scope: Option<&Scope>, mode: Mode) -> Result<Self> {
        let fresh = format!("bench-{:016x}", rand::random::<u64>());
        let Some(scope) = scope else {
            let id = RECORD.into();
            return Ok(Self { ns: fresh, id, mode, owns_namespace: true, expiry: None });
        };
        if db.status().await?.role == Role::Edge {
            db.sync().await.map_err(|error| error.context("the edge must first catch up"))?;
        }
        let namespace = db.namespace(scope.ns()).await?;
        check_rules(&namespace)?;
        // The id must be inside the scope whether that is read as a prefix or, as in a grant, a subtree.
        let slash = if Scope::around(scope.ns(), scope.prefix()).is_subtree() { "/" } else { "" };
        let dataset = Self {
            ns: namespace.name,
            id: format!("{}{slash}{fresh}/{RECORD}", scope.prefix()),
            mode: namespace.mode,
            owns_namespace: false,
            expiry: namespace.rules.ttl.map(|_| Expiry::Never),
        };
        if !dataset.is_empty(db).await? {
            return Err(Error::condition_failed(format!(
                "{} is taken; run again",
                dataset.scope()
            )));
        }
        let status = db.status().await?;
        if status.role == Role::Edge && !status.scopes.contains(&dataset.scope()) {
            return Err(Error::invalid(format!(
                "this edge does not hold all of {scope}; give --scope a part of {}",
                status.scopes
            )));
        }
        Ok(dataset)
    }

    pub fn scope(&self) -> Scope {
        Scope::new(&self.ns, &self.id)
    }

    pub fn put(&self, key: Key, value: Vec<u8>) -> Put {
        Put { expiry: self.expiry, ..Put::new(&self.ns, &self.id, value).key(key.to_string()) }
    }

    pub fn query(&self) -> Query {
        Query::record(&self.ns, &self.id)
    }

    pub async fn create(&self, db: &Db) -> Result<()> {
        if !self.owns_namespace {
            return Ok(());
        }
        let created = db.create_namespace(NewNamespace::new(&self.ns).mode(self.mode)).await;
        created.map(drop).map_err(|error| match error.kind() {
            ErrorKind::Denied => Error::denied(format!(
                "cannot create a namespace to work in: {error}. Or pass --scope NS or \
                 --scope NS/ID-PREFIX, naming a place that you may read and write"
            )),
            ErrorKind::OutcomeUnknown => self.with_cleanup_hint(error),
            _ => error.context("cannot create a namespace to work in"),
        })
    }

    pub async fn remove(&self, db: &Db) -> Result<()> {
        let removed = match self.owns_namespace {
            true => db.drop_namespace(&self.ns).await.map(drop),
            false => self.delete_record(db).await,
        };
        match removed {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(self.with_cleanup_hint(error.context("cannot clean up")))
            }
            _ => Ok(()),
        }
    }

    async fn delete_record(&self, db: &Db) -> Result<()> {
        let deleted = db.write(Write::from(DeleteRange::record(&self.ns, &self.id)).wait()).await;
        match deleted {
            // A caller that may not write has no data to remove.
            Err(error) if error.kind() != ErrorKind::Denied => Err(error),
            _ if self.is_empty(db).await? => Ok(()),
            Err(error) => Err(error),
            Ok(_) => Err(Error::internal("some items outlasted the delete")),
        }
    }

    async fn is_empty(&self, db: &Db) -> Result<bool> {
        let mut items = db.scan(self.query().keys_only().limit(1));
        Ok(items.try_next().await?.is_none())
    }

    /// Adds how to remove the data by hand.
    pub fn with_cleanup_hint(&self, error: Error) -> Error {
        let command = match self.owns_namespace {
            true => format!("ns drop {}", self.ns),
            false => format!("delete {} '{}' --all", self.ns, self.id.replace('\'', r"'\''")),
        };
        Error::new(error.kind(), format!("{error}; `foreshore {command}` removes what is left"))
    }
}

fn check_rules(Namespace { name, rules, .. }: &Namespace) -> Result<()> {
    let obstacle = match &rules.policy {
        Some(policy) => format!("has the policy {policy:?}, which could change the records"),
        None if rules.require_timestamp => "takes only writes that bring a timestamp".into(),
        None => return Ok(()),
    };
    Err(Error::invalid(format!("namespace {name:?} {obstacle}; give --scope another")))
}
