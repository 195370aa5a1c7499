//! The URLs that a client turns to when a node does not answer over UDP.
//!
//! Some are given, by a ticket or a cluster's URL. Others are learned from the nodes, and replace what
//! was learned before. A profile keeps those, since its next start may be on a network without UDP.

use foreshore_model::Error;
use foreshore_model::cluster::NodeUrls;
use foreshore_protocol::{Notice, Welcome};
use parking_lot::Mutex;

use crate::trust::Profile;
use crate::websocket::{WebSocketUrl, is_url, urls_at};

#[derive(Debug, Default)]
pub(crate) struct Fallbacks {
    given: NodeUrls,
    learned: Mutex<NodeUrls>,
    profile: Option<Profile>,
    /// Why the last attempt at one of them failed, unless a connection has been made since.
    failure: Mutex<Option<Error>>,
}

impl Fallbacks {
    pub fn given(given: NodeUrls) -> Self {
        Self { given, ..Self::default() }
    }

    pub fn of_profile(profile: &Profile) -> Self {
        Self {
            given: profile.record_urls().clone(),
            learned: Mutex::new(profile.learned_urls()),
            profile: Some(profile.clone()),
            failure: Mutex::default(),
        }
    }

    /// The URLs of the node at `address`, the newest first.
    pub fn of(&self, address: &str) -> Vec<String> {
        let mut urls = Vec::from_iter(self.learned.lock().of(address).map(String::from));
        for url in self.given.of(address) {
            if !urls.iter().any(|it| it == url) {
                urls.push(url.into());
            }
        }
        urls
    }

    pub fn learned(&self) -> NodeUrls {
        self.learned.lock().clone()
    }

    /// Notes a new connection to `address`, and what its welcome says.
    pub fn welcomed(&self, address: &str, welcome: &Welcome) {
        *self.failure.lock() = None;
        // The address may be a forwarded port, and then the node's loopback is not this machine's.
        let mut own = urls_at(address, &welcome.urls);
        own.retain(|it| it.parse().is_ok_and(|url: WebSocketUrl| !url.is_loopback()));
        let own = (!is_url(address)).then_some((address, own));
        self.learn(own, welcome.notice.as_ref());
    }

    pub fn noticed(&self, notice: &Notice) {
        self.learn(None, Some(notice));
    }

    fn learn(&self, own: Option<(&str, Vec<String>)>, notice: Option<&Notice>) {
        let mut learned = self.learned.lock();
        let before = learned.clone();
        if let Some((address, urls)) = own {
            learned.set(address, &urls);
        }
        if let Some(Notice { cores, urls, .. }) = notice {
            // A core that has just started has not yet heard from the others.
            for core in cores.iter().filter(|core| urls.of(core).next().is_some()) {
                learned.set(core, &Vec::from_iter(urls.of(core).map(String::from)));
            }
        }
        if let Some(profile) = self.profile.as_ref().filter(|_| *learned != before) {
            profile.remember_urls(&learned);
        }
    }

    pub fn failed(&self, cause: Error) {
        *self.failure.lock() = Some(cause);
    }

    /// Adds why the fallbacks were of no help to `silence`, which says that UDP was not.
    pub fn explain(&self, silence: Error) -> Error {
        match &*self.failure.lock() {
            Some(failure) => both_failed(&silence, Error::unavailable(failure.message())),
            None => silence,
        }
    }
}

pub(crate) fn both_failed(udp: &Error, websocket: Error) -> Error {
    websocket.context(format_args!("{}; and by WebSocket", udp.message()))
}
