//! A light follower's connection. It follows, reports and reconnects as an edge's does.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foreshore::feed::FeedEvent;
use foreshore::{Error, Report, Result, Role, SignIn};
use foreshore_net::{
    Backoff, Client, Principal, Profile, ReportSchedule, Roaming, Session, Sockets, Ticket, User,
};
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
    /// The longest time between heartbeats that it has been told of. Zero if it was never quiet.
    pub quiet_interval: Duration,
    /// Why its last feed ended.
    problem: Option<Error>,
    /// The first thing that was wrong with what it was sent.
    fault: Option<Error>,
}

/// How a follower gets in.
pub enum Credential {
    Ticket(Ticket),
    User { subject: String, sign_in: SignIn },
}

pub struct Follower {
    /// A member's name, or a user's subject.
    name: String,
    pub state: Arc<Mutex<State>>,
    client: Client,
    task: Option<JoinHandle<()>>,
}

impl Follower {
    /// Connects to `upstream`. With a ticket, it first enrols at the core.
    pub async fn join(
        credential: Credential,
        sockets: Sockets,
        group: &'static str,
        upstream: SocketAddr,
    ) -> Result<Self> {
        let (name, principal) = match credential {
            Credential::Ticket(ticket) => {
                let profile = Profile::enrol_in_memory(&ticket, &sockets, WAIT_LIMIT).await?;
                (profile.member().name.clone(), Principal::Member(profile))
            }
            Credential::User { subject, sign_in } => {
                (subject, Principal::User(User::new(&sign_in, Role::Edge)?))
            }
        };
        let client = Client::for_edge(principal, vec![upstream.to_string()], Roaming::Never);
        client.share_sockets(&sockets);
        let (deadline, mut backoff) = (Instant::now() + WAIT_LIMIT, Backoff::default());
        while let Err(cause) = client.connect(TIMEOUT).await {
            if Instant::now() > deadline {
                return Err(cause);
            }
            backoff.wait(&cause).await;
        }
        let checker = Checker::new(name.clone(), group);
        let state = Arc::new(Mutex::new(State { checker, ..State::default() }));
        Ok(Self { name, state, client, task: None })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn start(&mut self, thread: &RuntimeThread, observed: &Arc<Observed>) {
        self.state.lock().live_since = None;
        let (client, state, observed) = (self.client.clone(), self.state.clone(), observed.clone());
        self.task = Some(thread.spawn(Task { client, state, observed }.run()));
    }

    pub fn stop(&mut self) {
        if let Some(task) = self.task.take() {
            task.abort();
            end_quiet(&self.client);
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

/// For when a feed ends, and its connection may stay.
fn end_quiet(client: &Client) {
    if let Some(session) = client.session() {
        session.set_quiet(false);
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
            end_quiet(&self.client);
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
        let mut reports = ReportSchedule::new(time::Instant::now());
        let mut report_due = pin!(time::sleep_until(reports.due()));
        loop {
            if report_due.deadline() != reports.due() {
                report_due.as_mut().reset(reports.due());
            }
            tokio::select! {
                biased;
                () = &mut report_due => {
                    self.report(&session, lag, reports.start(time::Instant::now()));
                }
                reply = feed.next() => {
                    let reply = reply?.ok_or_else(|| Error::unavailable("the feed has ended"))?;
                    let event = requests::Follow::output(reply)?;
                    if let FeedEvent::CaughtUp { as_of, quiet } = event {
                        reports.heartbeat(quiet, time::Instant::now());
                        session.set_quiet(quiet.is_some());
                        lag = as_of.map(|as_of| session.now().since(as_of));
                    }
                    self.take(event);
                }
            }
        }
    }

    fn take(&self, event: FeedEvent) {
        let mut state = self.state.lock();
        if let FeedEvent::CaughtUp { quiet, .. } = event {
            let interval = quiet.map(|quiet| quiet.interval).unwrap_or_default();
            state.quiet_interval = state.quiet_interval.max(interval);
            state.live_since.get_or_insert_with(Instant::now);
        }
        let note_lag = |due: Instant| self.observed.lags.lock().push(due.elapsed());
        if let Err(fault) = state.checker.take(event, note_lag) {
            state.fault.get_or_insert(fault);
        }
    }

    fn report(&self, session: &Session, lag: Option<Duration>, interval: Option<Duration>) {
        let report = Request::Report(Report {
            version: env!("CARGO_PKG_VERSION").into(),
            upstream: Some(session.address().to_string()),
            upstream_name: Some(session.peer().name.clone()),
            lag,
            pending: 0,
            rejected: 0,
            problem: None,
            serving: Vec::new(),
            interval,
            feeds: None,
        });
        let client = self.client.clone();
        // An edge, too, leaves a report that fails to the next one.
        tokio::spawn(async move { client.request(report, Context::default(), TIMEOUT).await.ok() });
    }
}
