//! What each plugin has spent and logged on this node. It lives in memory, and is bounded.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, SystemTime};

use foreshore_model::Timestamp;
use foreshore_model::plugin::{Level, LogLine, Usage};
use parking_lot::Mutex;

/// How much of each plugin's log is held. The oldest lines make way.
const LOG_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Journal(Mutex<HashMap<String, Account>>);

#[derive(Default)]
struct Account {
    usage: Usage,
    lines: VecDeque<LogLine>,
    bytes: usize,
}

fn weight(line: &LogLine) -> usize {
    size_of::<LogLine>() + line.source.len() + line.message.len()
}

impl Journal {
    fn with_account(&self, plugin: &str, change: impl FnOnce(&mut Account)) {
        let mut accounts = self.0.lock();
        match accounts.get_mut(plugin) {
            Some(account) => change(account),
            None => change(accounts.entry(plugin.into()).or_default()),
        }
    }

    pub(crate) fn count(&self, plugin: &str, time: Duration, failed: bool) {
        self.with_account(plugin, |Account { usage, .. }| {
            usage.calls += 1;
            usage.errors += u64::from(failed);
            usage.time += time;
        });
    }

    pub(crate) fn write(&self, plugin: &str, level: Level, source: &str, message: String) {
        let now = Timestamp::from(SystemTime::now());
        self.with_account(plugin, |Account { lines, bytes, .. }| {
            // No two lines share a time, so that a reader can go on from the last one it saw.
            let time = lines.back().map_or(now, |last| last.time.next().max(now));
            let line = LogLine { time, level, source: source.into(), message };
            *bytes += weight(&line);
            lines.push_back(line);
            while let Some(oldest) = lines.pop_front_if(|_| *bytes > LOG_BYTES) {
                *bytes -= weight(&oldest);
            }
        });
    }

    pub fn usage(&self) -> BTreeMap<String, Usage> {
        self.0.lock().iter().map(|(plugin, account)| (plugin.clone(), account.usage)).collect()
    }

    pub fn lines(&self, plugin: &str, after: Option<Timestamp>) -> Vec<LogLine> {
        let accounts = self.0.lock();
        let lines = accounts.get(plugin).into_iter().flat_map(|account| &account.lines);
        lines.filter(|line| Some(line.time) > after).cloned().collect()
    }

    /// Forgets the plugins that `is_deployed` does not know.
    pub fn retain(&self, is_deployed: impl Fn(&str) -> bool) {
        self.0.lock().retain(|plugin, _| is_deployed(plugin));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chatty_plugin_loses_its_own_oldest_lines_and_no_others() {
        let journal = Journal::default();
        journal.write("quiet", Level::Info, "f", "hello".into());
        (0..10_000).for_each(|n| journal.write("chatty", Level::Info, "f", n.to_string()));
        let lines = journal.lines("chatty", None);
        assert!(lines.iter().map(weight).sum::<usize>() <= LOG_BYTES);
        let [.., before, last] = &lines[..] else { panic!("too few lines are held") };
        assert_eq!(last.message, "9999");
        assert_eq!(journal.lines("chatty", Some(before.time)), std::slice::from_ref(last));
        assert_eq!(journal.lines("quiet", None).len(), 1);
    }
}
