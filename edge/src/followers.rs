//! What a relay tells the core about the edges that it feeds.
//!
//! A quiet edge's report stands for a whole interval, and one that is cut off cannot take it back.
//! The relay notices first, so its own reports say which of those no longer give their edge's lag.

use std::collections::HashMap;

use foreshore_model::feed::Quiet;
use foreshore_model::last_seen::LEVEL_LAG;
use foreshore_model::{FeedReport, Report};
use foreshore_runtime::time::Instant;

pub(crate) struct Followers {
    started: Instant,
    /// How many feeds each edge has. A new one may open before the last is found to be dead.
    open: HashMap<String, usize>,
    owed_since: HashMap<String, Instant>,
    /// When each edge lost its last feed.
    ended: HashMap<String, Instant>,
}

impl Followers {
    pub fn new(started: Instant) -> Self {
        Self { started, open: HashMap::new(), owed_since: HashMap::new(), ended: HashMap::new() }
    }

    pub fn note_feed(&mut self, edge: &str, is_open: bool, now: Instant) {
        let feeds = self.open.entry(edge.to_owned()).or_default();
        if is_open {
            *feeds += 1;
            self.ended.remove(edge);
        } else if *feeds > 1 {
            *feeds -= 1;
        } else {
            self.open.remove(edge);
            self.ended.insert(edge.to_owned(), now);
        }
    }

    pub fn set_owed(&mut self, edge: &str, since: Option<Instant>) {
        match since {
            Some(since) => self.owed_since.insert(edge.to_owned(), since),
            None => self.owed_since.remove(edge),
        };
    }

    /// None if no edge can have a report that depends on this one.
    pub fn report(&mut self, now: Instant) -> Option<FeedReport> {
        self.ended.retain(|_, ended| now - *ended <= Quiet::LONGEST + Report::INTERVAL);
        if self.open.is_empty() && self.ended.is_empty() {
            return None;
        }
        let owed = self.owed_since.iter().map(|(edge, since)| (edge.clone(), now - *since));
        Some(FeedReport {
            uptime: now - self.started,
            owed: owed.filter(|(_, age)| *age >= LEVEL_LAG).collect(),
            ended: self.ended.keys().cloned().collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_relay_names_the_edges_that_it_has_kept_waiting_or_has_lately_lost() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut followers = Followers::new(start);
        assert_eq!(followers.report(start), None);
        for edge in ["cut", "busy", "back", "back"] {
            followers.note_feed(edge, true, start);
        }
        followers.note_feed("back", false, at(1));
        followers.set_owed("cut", Some(at(1)));
        followers.set_owed("busy", Some(at(3)));
        let FeedReport { uptime, owed, ended } = followers.report(at(3)).unwrap();
        assert_eq!((uptime.as_secs(), ended.len()), (3, 0));
        assert_eq!(Vec::from_iter(owed), [("cut".to_owned(), Duration::from_secs(2))]);

        followers.note_feed("cut", false, at(10));
        let ended = [37, 38].map(|now| followers.report(at(now)).unwrap().ended.contains("cut"));
        assert_eq!(ended, [true, false]);
    }
}
