//! One JavaScript handle on a database, with its subscriptions and its token callback.
//!
//! The package numbers its own subscriptions, and each is registered before its request returns.
//! So one can be closed while it is still opening. Timeouts and freshness travel with each request,
//! and nothing else is kept here. A browser can therefore replace a connection under a handle.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::{Arc, OnceLock};

use foreshore::{Db, EdgeOptions, Error, Query, Result, SignIn, SignOut};
use futures::future::{BoxFuture, FutureExt, TryFutureExt};
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::data;
use super::reply::{Reply, Step, Work};
use super::request::{Reader, Request};
use crate::arguments::{self, EdgeSettings};
use crate::keywords::{Language, option_kinds};
use crate::requests::{self, Arguments, PendingJson};
use crate::subscription::Subscription;
use crate::tokens::{self, TokenRequest, TokenRequests};

type Table = fn(&Db, &str, &mut Reader) -> Result<Option<PendingJson>>;
type Steps = BoxStream<'static, Result<Reply>>;

/// By default it refuses the requests of administrators, and their code is not linked.
#[derive(Default)]
pub struct Connection {
    db: OnceLock<Db>,
    administration: Option<Table>,
    closed: CancellationToken,
    subscriptions: Mutex<BTreeMap<u64, Arc<Subscription<Reply>>>>,
    token_requests: OnceLock<TokenRequests>,
    /// The calls of the token callback that are under way.
    unanswered: Mutex<BTreeMap<u64, TokenRequest>>,
}

impl Connection {
    pub fn with_administration() -> Self {
        let table: Table = |db, name, given| requests::administration(db, name, given);
        Self { administration: Some(table), ..Self::default() }
    }

    /// Reads who signs in, if anyone does. The token then comes from the package's callback.
    pub fn read_sign_in(&self, given: &mut Reader) -> Result<Option<SignIn>> {
        let url = given.optional_string()?;
        let user = given.optional_string()?.zip(given.optional_string()?);
        Ok(url.map(|url| {
            let (sign_in, requests) = tokens::sign_in(url, user);
            self.token_requests.get_or_init(|| requests);
            sign_in
        }))
    }

    /// Reads the arguments of `open` that follow its folder.
    pub fn read_edge_options(
        &self,
        given: &mut Reader,
        mut defaults: EdgeOptions,
    ) -> Result<EdgeOptions> {
        defaults.sign_in = self.read_sign_in(given)?;
        let settings = EdgeSettings {
            ticket: given.optional_string()?,
            follow: given.optional_list(Arguments::string)?,
            follow_where: given.list(Arguments::string)?,
            upstreams: given.list(Arguments::string)?,
            memory_budget: given.optional_text()?,
            outbox_limit: given.optional_text()?,
        };
        settings.apply(defaults)
    }

    /// Gives it the database that the host has opened. Several connections may share one.
    pub fn attach(&self, db: Db) {
        self.db.get_or_init(|| db);
    }

    /// Ends its subscriptions and refuses later requests, and leaves the database open.
    pub fn detach(&self) {
        self.closed.cancel();
    }

    /// As [`Self::detach`], and the future closes the database.
    pub fn close(&self) -> BoxFuture<'static, ()> {
        self.detach();
        let db = self.db.get().cloned();
        Box::pin(async move {
            if let Some(db) = db {
                db.close().await;
            }
        })
    }

    /// Starts a request. None if it has been answered, in `reply`, which the host can use again.
    pub fn start(
        self: &Arc<Self>,
        mut request: Request,
        reply: &mut Reply,
    ) -> Result<Option<Work>> {
        reply.clear();
        let given = &mut request.arguments;
        match request.method {
            "option_kinds" => reply.bytes(json!(option_kinds(Language::JavaScript)).to_string()),
            "next" => return Ok(Some(self.next(given.number()?))),
            "unsubscribe" => {
                let removed = self.subscriptions.lock().remove(&given.number()?);
                if let Some(subscription) = removed {
                    subscription.close();
                }
            }
            "token_request" => return Ok(Some(self.clone().token_request(given.number()?))),
            "token" => {
                let (number, succeeded, text) = (given.number()?, given.switch()?, given.string()?);
                let asked = self.unanswered.lock().remove(&number);
                if let Some(asked) = asked {
                    asked.send(if succeeded { Ok(text) } else { Err(text.into()) }).ok();
                }
            }
            "close" => return Ok(Some(self.close().map(|()| Ok(Reply::default())).boxed())),
            _ => return self.start_on_db(request, reply),
        }
        Ok(None)
    }

    fn start_on_db(&self, mut request: Request, reply: &mut Reply) -> Result<Option<Work>> {
        let db = self.db.get().filter(|_| !self.closed.is_cancelled());
        let db = request.view(db.ok_or_else(|| Error::invalid("the handle has been closed"))?);
        let given = &mut request.arguments;
        let work = match request.method {
            "get" => return data::get(&db, given, reply),
            "search" => return data::search(&db, given, reply),
            "page" => data::page(db.into_owned(), given)?,
            "events" => data::events(db.into_owned(), given)?,
            "write" => data::write(db.into_owned(), given, request.id)?,
            "call" => data::call(db.into_owned(), given, request.id)?,
            "delay" => data::delay(db.into_owned(), given, request.id)?,
            "watch" => self.subscribe(given.number()?, watch(db.into_owned(), given)?),
            "live" => self.subscribe(given.number()?, live(db.into_owned(), given)?),
            "position" => answer(json!(db.position())),
            "is_embedded" => answer(json!(db.local().is_some())),
            "sign_out" => {
                let how = SignOut { wipe: given.switch()?, force: given.switch()? };
                let db = db.into_owned();
                async move { db.sign_out(how).await.map(|()| Reply::of_json("null")) }.boxed()
            }
            name => self.look_up(&db, name, given)?.map_ok(Reply::of_json).boxed(),
        };
        if request.is_repeat {
            let first = Error::outcome_unknown("the edge stopped before it answered");
            return Ok(Some(work.map_err(|error| error.after(Some(first))).boxed()));
        }
        Ok(Some(work))
    }

    fn look_up(&self, db: &Db, name: &str, given: &mut Reader) -> Result<PendingJson> {
        if let Some(pending) = requests::ordinary(db, name, given)? {
            return Ok(pending);
        }
        let administration = self.administration.ok_or_else(|| {
            Error::denied("this takes an administrator, and a browser cannot be one")
        })?;
        administration(db, name, given)?.ok_or_else(|| requests::unknown(name))
    }

    /// Gives the first step.
    fn subscribe(&self, number: u64, steps: Steps) -> Work {
        let subscription = Subscription::new(steps, self.closed.child_token());
        self.subscriptions.lock().insert(number, Arc::new(subscription));
        self.next(number)
    }

    fn next(&self, number: u64) -> Work {
        let Some(subscription) = self.subscriptions.lock().get(&number).cloned() else {
            let step = if self.closed.is_cancelled() { Step::Ended } else { Step::Unknown };
            return ready(Ok(Reply::of_step(step))).boxed();
        };
        Box::pin(async move {
            let step = subscription.next().await?;
            Ok(step.unwrap_or_else(|| Reply::of_step(Step::Ended)))
        })
    }

    /// Waits until a token is wanted, and keeps that request under `number`. False if none will be.
    fn token_request(self: Arc<Self>, number: u64) -> Work {
        Box::pin(async move {
            let asked = match self.token_requests.get() {
                Some(requests) => self.closed.run_until_cancelled(requests.next()).await.flatten(),
                None => None,
            };
            let Some(asked) = asked else { return Ok(Reply::of_json("false")) };
            let mut unanswered = self.unanswered.lock();
            // A callback may never return, and is then given up.
            unanswered.retain(|_, earlier| !earlier.is_canceled());
            unanswered.insert(number, asked);
            Ok(Reply::of_json("true"))
        })
    }
}

fn answer(json: serde_json::Value) -> Work {
    ready(Ok(Reply::of_json(json.to_string()))).boxed()
}

/// A watch opens with its state or its position, so the first step does not wait for a write.
fn watch(db: Db, given: &mut Reader) -> Result<Steps> {
    let watch = arguments::watch(given.text()?, given.keywords()?)?;
    let ns = watch.scope.ns().to_owned();
    let events = async move { db.watch(watch).await }.map_ok(move |events| {
        events.try_filter_map(move |event| ready(Ok(Reply::of_event(event, &ns))))
    });
    Ok(events.try_flatten_stream().boxed())
}

fn live(db: Db, given: &mut Reader) -> Result<Steps> {
    let query = arguments::scan(given.text()?, given.keywords()?)?;
    let query = Query { limit: given.count()?, ..query };
    let results = async move { db.live(query).await }.try_flatten_stream();
    Ok(results.map_ok(Reply::of_live_result).boxed())
}
