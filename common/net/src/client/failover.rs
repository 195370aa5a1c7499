//! Failover: moving to another node when this one says to, or stops answering.

use std::sync::{Arc, Weak};
use std::time::Duration;

use foreshore_model::{Error, Role};
use foreshore_protocol::Notice;
use foreshore_runtime::time::{Instant, sleep};
use parking_lot::Mutex;
use quinn::Connection;
use tokio::sync::watch;

use super::principal::Principal;
use super::session::ConnectionHandle;
use super::target::Target;
use crate::fallbacks::Fallbacks;
use crate::frame::FrameReader;
use crate::liveness::frames_sent;

/// A live node's QUIC acknowledges within a round trip, however busy the node is. This much longer
/// is less than an election takes, so a client is back by the time that there is a leader.
const SILENCE_TIMEOUT: Duration = Duration::from_millis(750);
/// TCP holds everything back while it resends, and tells of a node that has died by itself.
const WEBSOCKET_SILENCE_TIMEOUT: Duration = Duration::from_secs(3);
const DEFERRED_NOTICE_DELAY: Duration = Duration::from_secs(3);
pub(super) const POLL: Duration = Duration::from_millis(200);

/// How far a client lets the cores' notices move it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Roaming {
    /// It keeps to the addresses that it is given.
    Never,
    /// Once it has reached a core at that core's own address, it will turn to any.
    AmongCores,
    /// It also moves to the leader, which saves a hop, and its profile remembers the cores.
    ToLeader,
}

/// Where a client turns next, and what it has been told that bears on that.
#[derive(Debug)]
pub(super) struct Failover {
    pub principal: Principal,
    pub target: watch::Sender<Target>,
    pub fallbacks: Arc<Fallbacks>,
    /// Not for a node on this machine. Nor for a core, which must reach just the core that it means,
    /// whereas several may share a URL.
    pub may_fall_back: bool,
    roaming: Roaming,
    last_leader: Mutex<Option<String>>,
}

impl Failover {
    pub(super) fn new(principal: Principal, target: Target, roaming: Roaming) -> Self {
        let is_core = matches!(&principal, Principal::Member(it) if it.member().role == Role::Core);
        let may_fall_back = !is_core && matches!(target, Target::Addresses(_));
        let fallbacks = match &principal {
            _ if !may_fall_back => Fallbacks::default(),
            Principal::Member(profile) => Fallbacks::of_profile(profile),
            Principal::User(user) => Fallbacks::given(user.url().urls.clone()),
        };
        Self {
            principal,
            fallbacks: Arc::new(fallbacks),
            may_fall_back,
            target: watch::Sender::new(target),
            roaming,
            last_leader: Mutex::default(),
        }
    }

    pub(super) fn set_addresses(&self, addresses: Vec<String>) {
        let target = Target::Addresses(addresses);
        self.target.send_if_modified(|old| std::mem::replace(old, target) != *old);
    }

    /// Applies the notice in a welcome. If it says to go elsewhere and this was the last address to
    /// try, the client stays for a while, and the notice is returned to be applied later.
    pub(super) fn apply_first_notice(
        &self,
        notice: &Notice,
        session: &ConnectionHandle,
    ) -> Option<Notice> {
        let was_last = matches!(&*self.target.borrow(), Target::Addresses(all) if all.last() == Some(&session.dialled));
        let stays = notice.go_elsewhere && was_last;
        self.apply_notice(
            &Notice { go_elsewhere: notice.go_elsewhere && !stays, ..notice.clone() },
            session,
        );
        stays.then(|| notice.clone())
    }

    /// The error for a target that has not answered.
    pub(super) fn no_answer(&self) -> Error {
        let silence = self.target.borrow().no_answer();
        self.fallbacks.explain(silence)
    }

    fn apply_notice(&self, notice: &Notice, session: &ConnectionHandle) {
        self.fallbacks.noticed(notice);
        let Target::Addresses(mut addresses) = self.target.borrow().clone() else { return };
        let mut leaves = false;
        if self.roaming != Roaming::Never && addresses.iter().any(|it| notice.cores.contains(it)) {
            addresses.clone_from(&notice.cores);
            if self.roaming == Roaming::ToLeader {
                if let Principal::Member(profile) = &self.principal {
                    profile.remember_cores(&notice.cores);
                }
                move_last(&mut addresses, |it| Some(it) != notice.leader.as_ref());
                // Once for each leader, since this client may have no way to it.
                let is_new = |leader: &&String| {
                    self.last_leader.lock().replace((*leader).clone()).as_ref() != Some(*leader)
                };
                leaves =
                    notice.leader.as_ref().filter(is_new).is_some_and(|it| *it != session.dialled);
            }
        }
        if notice.go_elsewhere && addresses.len() > 1 {
            move_last(&mut addresses, |it| *it == session.dialled);
            leaves = true;
        }
        self.set_addresses(addresses);
        if leaves {
            session.retire();
        }
    }

    fn try_last(&self, address: &str) {
        let Target::Addresses(mut addresses) = self.target.borrow().clone() else { return };
        move_last(&mut addresses, |it| it == address);
        self.set_addresses(addresses);
    }
}

fn move_last(addresses: &mut Vec<String>, is_moved: impl Fn(&String) -> bool) {
    let mut moved = Vec::from_iter(addresses.extract_if(.., |it| is_moved(it)));
    addresses.append(&mut moved);
}

/// Runs for as long as the connection does.
pub(super) async fn run_failover(
    client: Weak<Failover>,
    session: ConnectionHandle,
    deferred: Option<Notice>,
) {
    let Some(mut target) = client.upgrade().map(|client| client.target.subscribe()) else { return };
    let listen = async |stream| {
        let mut notices = FrameReader::new(stream);
        while let Ok(Some(notice)) = notices.next().await {
            client.upgrade()?.apply_notice(&notice, &session);
        }
        Some(())
    };
    let listening = async {
        if let Some(notice) = deferred {
            tokio::select! {
                () = sleep(DEFERRED_NOTICE_DELAY) => client.upgrade()?.apply_notice(&notice, &session),
                news = session.connection.accept_uni() => return listen(news.ok()?).await,
            }
        }
        listen(session.connection.accept_uni().await.ok()?).await
    };
    let watching = async {
        // With nowhere else to go, it is better to wait than to start a new handshake.
        let has_choice = |target: &_| matches!(target, Target::Addresses(all) if all.len() > 1);
        target.wait_for(has_choice).await.ok()?;
        let is_udp = session.tunnel.is_none();
        let silence = if is_udp { SILENCE_TIMEOUT } else { WEBSOCKET_SILENCE_TIMEOUT };
        goes_unanswered(&session.connection, silence).await;
        client.upgrade()?.try_last(&session.dialled);
        session.close_for(Error::unavailable(format!("{} has fallen silent", session.dialled)));
        Some(())
    };
    tokio::select! {
        _ = session.connection.closed() => {}
        _ = futures::future::join(listening, watching) => {}
    }
}

/// Resolves when something that calls for an acknowledgement has had none for `silence`, and for three
/// round trips more.
pub(super) async fn goes_unanswered(connection: &Connection, silence: Duration) {
    let (mut before, mut waiting_since) = (connection.stats(), None);
    loop {
        sleep(POLL).await;
        let now = connection.stats();
        if now.udp_rx.datagrams > before.udp_rx.datagrams {
            waiting_since = None;
        } else if frames_sent(&now) > frames_sent(&before) {
            waiting_since.get_or_insert_with(Instant::now);
        }
        if waiting_since.is_some_and(|since| since.elapsed() >= silence + 3 * now.path.rtt) {
            return;
        }
        before = now;
    }
}
