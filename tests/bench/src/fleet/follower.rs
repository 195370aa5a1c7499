//! A light follower's connection. It follows, reports and reconnects as an edge's does.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foreshore::feed::FeedEvent;
use foreshore::{Error, Report, Result};
use foreshore_net::{Backoff, Client, Profile, Roaming, Session, Sockets, Ticket};
use foreshore_protocol::{Context, Request, TypedRequest, requests};
use foreshore_tests::WAIT_LIMIT;
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time;

use super::checker::Checker;
use crate::load::Times;
use crate::runtime_thread::RuntimeThread;

/// An edge's, for connecting and for each request.
const TIMEOUT: Duration = Duration::from_secs(5);

/// What all the followers of a fleet note together.
#[derive(Default)]
pub struct Observed {
    pub lags: Mutex<Times>,
    /// How many feeds were lost after they had caught up, and why the last was.
    pub losses: Mutex<(u32, Option<Error>)>,
}

#[derive(Debug, Default)]
pub struct State {
    pub checker: Checker,
    /// When its present feed caught up.
    pub live_since: Option<Instant>,
    /// Why its last feed ended.
    problem: Option<Error>,
    /// The first thing that was wrong with what it was sent.
    fault: Option<Error>,
}

pub struct Follower {
    pub state: Arc<Mutex<State>>,
    client: Client,
    task: Option<JoinHandle<()>>,
}

impl Follower {
    /// Enrols at the core, and connects to `upstream`.
    pub async fn join(
        ticket: Ticket,
        sockets: Sockets,
        group: &'static str,
        upstream: SocketAddr,
    ) -> Result<Self> {
        let profile = Profile::enrol_in_memory(&ticket, &sockets, WAIT_LIMIT).await?;
        let client = Client::for_edge(&profile, vec![upstream.to_string()], Roaming::Never);
        client.share_sockets(&sockets);
        let (deadline, mut backoff) = (Instant::now() + WAIT_LIMIT, Backoff::default());
        while let Err(cause) = client.connect(TIMEOUT).await {
            if Instant::now() > deadline {
                return Err(cause);
            }
            backoff.wait(&cause).await;
        }
        let checker = Checker::new(profile.member().name.clone(), group);
        let state = Arc::new(Mutex::new(State { checker, ..State::default() }));
        Ok(Self { state, client, task: None })
    }

    pub fn name(&self) -> &str {
        &self.client.profile().member().name
    }

    pub fn start(&mut self, thread: &RuntimeThread, observed: &Arc<Observed>) {
        self.state.lock().live_since = None;
        let (client, state, observed) = (self.client.clone(), self.state.clone(), observed.clone());
        self.task = Some(thread.spawn(Task { client, state, observed }.run()));
    }

    pub fn stop(&mut self) {
        if let Some(task) = self.task.take() {
            task.abort();
        }
    }

    /// Panics if it has found fault with its feed.
    pub fn passes(&self, test: impl Fn(&State) -> bool) -> bool {
        let state = self.state.lock();
        if let Some(fault) = &state.fault {
            panic!("the feed of {} is wrong: {fault}", self.name());
        }
        test(&state)
    }
}

struct Task {
    client: Client,
    state: Arc<Mutex<State>>,
    observed: Arc<Observed>,
}

impl Task {
    async fn run(self) {
        let mut backoff = Backoff::default();
        loop {
            let Err(cause) = self.follow().await;
            if self.note_end(&cause) {
                backoff = Backoff::default();
            }
            backoff.wait(&cause).await;
        }
    }

    /// Returns whether the feed had caught up.
    fn note_end(&self, cause: &Error) -> bool {
        let mut state = self.state.lock();
        state.problem = Some(cause.clone());
        let was_live = state.live_since.take().is_some();
        if was_live {
            let mut losses = self.observed.losses.lock();
            *losses = (losses.0 + 1, state.problem.clone());
        }
        was_live
    }

    async fn follow(&self) -> Result<Infallible> {
        self.client.connect(TIMEOUT).await?;
        let request = Request::Follow(Box::new(self.state.lock().checker.follow()));
        let mut feed = self.client.subscribe(request, Context::default(), TIMEOUT).await?;
        let (session, mut lag) = (feed.session().clone(), None);
        let mut report_due = pin!(time::sleep(Duration::ZERO));
        loop {
            tokio::select! {
                biased;
                () = &mut report_due => {
                    self.report(&session, lag);
                    report_due.as_mut().reset(time::Instant::now() + Report::INTERVAL);
                }
                reply = feed.next() => {
                    let reply = reply?.ok_or_else(|| Error::unavailable("the feed has ended"))?;
                    let event = requests::Follow::output(reply)?;
                    if let FeedEvent::CaughtUp { as_of } = event {
                        lag = as_of.map(|as_of| session.now().since(as_of));
                    }
                    self.take(event);
                }
            }
        }
    }

    fn take(&self, event: FeedEvent) {
        let mut state = self.state.lock();
        if matches!(event, FeedEvent::CaughtUp { .. }) {
            state.live_since.get_or_insert_with(Instant::now);
        }
        let note_lag = |due: Instant| self.observed.lags.lock().push(due.elapsed());
        if let Err(fault) = state.checker.take(event, note_lag) {
            state.fault.get_or_insert(fault);
        }
    }

    fn report(&self, session: &Session, lag: Option<Duration>) {
        let report = Request::Report(Report {
            version: env!("CARGO_PKG_VERSION").into(),
            upstream: Some(session.address().to_string()),
            upstream_name: Some(session.peer().name.clone()),
            lag,
            pending: 0,
            rejected: 0,
            problem: None,
            serving: Vec::new(),
        });
        let client = self.client.clone();
        // An edge, too, leaves a report that fails to the next one.
        tokio::spawn(async move { client.request(report, Context::default(), TIMEOUT).await.ok() });
    }
}
