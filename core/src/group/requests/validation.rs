//! Validating writes away from the sequencer, and finding stored items that break a schema.
//!
//! A write comes here once the sequencer has said that it needs verdicts; see
//! [`foreshore_engine::validation`]. Rehearsals have a limiter of their own, in which each namespace has a
//! share, so a slow validator takes no turn from a call, and leaves turns for other namespaces.

use std::sync::Arc;
use std::time::Duration;

use foreshore_engine::validation::{as_call, check_puts, is_awaited, schemas};
use foreshore_engine::{Txn, Validation};
use foreshore_model::catalog::Member;
use foreshore_model::{
    Error, Format, Item, Namespace, PageToken, Query, Result, Schema, Scope, Violation,
    ViolationPage, Write, limits,
};
use foreshore_server::{Lane, blocking};
use foreshore_state::{Reader, Snapshot, View};
use tokio::time::{Instant, timeout_at};

use crate::group::Group;
use crate::group::functions::Held;
use crate::group::rocks::RocksSnapshot;
use crate::group::sequencer::Sequencer;

/// How long one page of violations may search for items.
const PAGE_TIME: Duration = Duration::from_millis(50);

fn late() -> Error {
    Error::unavailable("the write could not be validated in time; nothing was written")
}

impl Group {
    /// Rehearses `write`, and has the sequencer run `work` with the verdicts, until they are the ones
    /// that it needs. `work` evaluates that write and no other. `nonce` is as for [`Txn::apply_as`].
    pub async fn commit_validated<T: Send + 'static>(
        &self,
        (author, write, nonce): (Arc<Member>, Arc<Write>, Option<u64>),
        (lane, deadline): (Lane, Instant),
        work: impl Fn(&mut Sequencer<RocksSnapshot>) -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        let (work, mut held) = (Arc::new(work), Held::default());
        while Instant::now() < deadline {
            let (by, rehearsed) = (author.clone(), write.clone());
            let validating = self.validate((&author, &write), deadline, move |txn| {
                txn.apply_as(&by, &rehearsed, nonce).map(drop)
            });
            let validation = validating.await?;
            if !self.functions().lock(&write, &mut held, deadline).await? {
                continue;
            }
            let work = work.clone();
            let committing = self.submit(lane, deadline, move |sequencer| {
                sequencer.validated(Some(&validation), |sequencer| work(sequencer))
            });
            match committing.await {
                Err(error) if is_awaited(&error) => {}
                decided => return decided,
            }
        }
        Err(late())
    }

    /// The verdicts on `write`, which is what `rehearse` makes.
    pub async fn validate(
        &self,
        (author, write): (&Arc<Member>, &Write),
        deadline: Instant,
        rehearse: impl FnOnce(&mut Txn<Arc<View<RocksSnapshot>>>) -> Result<()> + Send + 'static,
    ) -> Result<Validation> {
        let permit = self.turn_to_validate(author, write, deadline).await?;
        let (plugins, view, by) =
            (self.plugins().clone(), self.view(), (author.clone(), self.now()));
        let running = blocking(move || {
            let _while_running = permit;
            plugins.validate(view, by, rehearse)
        });
        timeout_at(deadline, running).await.map_err(|_| late())?
    }

    /// For a write that is to run later: refuses it now if one of its puts breaks a schema.
    pub async fn check_puts(
        &self,
        author: &Arc<Member>,
        write: &Write,
        deadline: Instant,
    ) -> Result<()> {
        let catalog = self.view().replica.catalog.clone();
        let namespaces = write.ops.iter().map(|op| catalog.find_namespace(op.ns()));
        if namespaces.flatten().all(|ns| ns.rules.schema.is_none()) {
            return Ok(());
        }
        let permit = self.turn_to_validate(author, write, deadline).await?;
        let (author, write) = (author.clone(), write.clone());
        let end = Instant::now() + limits::VALIDATION_TIME;
        let checking = blocking(move || {
            let _while_running = permit;
            check_puts((&catalog, &author.grant), &write, &|| Instant::now() >= end)
        });
        timeout_at(deadline, checking).await.map_err(|_| late())?
    }

    async fn turn_to_validate(
        &self,
        author: &Member,
        write: &Write,
        deadline: Instant,
    ) -> Result<impl Send + use<>> {
        let call = as_call(self.view().catalog(), write);
        self.functions().validations.take(author, &call, deadline).await.map_err(|_| late())
    }

    /// One page of the items that break `schema`, or else the namespace's own.
    pub async fn check_schema(
        &self,
        ns: String,
        schema: Option<Schema>,
        resume: Option<PageToken>,
    ) -> Result<ViolationPage> {
        let (view, now) = (self.view(), self.now());
        blocking(move || {
            limits::check_name("namespace", &ns)?;
            let (reader, ns) = (view.reader(now), view.catalog().namespace(&ns)?);
            let refuse = |why| Error::invalid(format!("namespace {:?} {why}", ns.name));
            if ns.format != Format::Json {
                return Err(refuse("holds bytes, and a schema is for JSON"));
            }
            let schema = schema.as_ref().or(ns.rules.schema.as_ref());
            let schema = schema.ok_or_else(|| refuse("has no schema; give one to try it"))?;
            schemas::compile(schema)?;
            let mut query = Query::scope(Scope::new(&ns.name, ""));
            query.resume = resume;
            let end = Instant::now() + PAGE_TIME;
            let (page, mut violations) =
                (reader.page(&query, || Instant::now() >= end)?, Vec::new());
            for item in page.items {
                violations.extend(violation(&reader, (ns, schema), item)?);
            }
            Ok(ViolationPage { violations, next: page.next })
        })
        .await
    }
}

fn violation(
    reader: &Reader<impl Snapshot>,
    (ns, schema): (&Namespace, &Schema),
    mut item: Item,
) -> Result<Option<Violation>> {
    let len = item.large.as_ref().map_or(0, |large| large.len.try_into().unwrap_or(usize::MAX));
    let mut cause = limits::SCHEMA_VALUE.check(len).err();
    if cause.is_none() {
        reader.load(ns, &mut item)?;
        cause = schemas::check(schema, &item.value).and_then(Result::err);
    }
    Ok(cause.map(|cause| Violation { id: item.id, key: item.key, cause: cause.message().into() }))
}
