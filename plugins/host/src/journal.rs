//! Each plugin's usage counters and recent log lines on this node, in bounded memory.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use foreshore_model::Timestamp;
use foreshore_model::plugin::{Level, LogLine, Usage};
use parking_lot::Mutex;
use web_time::{SystemTime, UNIX_EPOCH};

/// How much of each plugin's log is kept. The oldest lines are dropped.
const LOG_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Journal(Mutex<HashMap<String, PluginRecord>>);

#[derive(Default)]
struct PluginRecord {
    usage: Usage,
    lines: VecDeque<LogLine>,
    bytes: usize,
}

fn weight(line: &LogLine) -> usize {
    size_of::<LogLine>() + line.source.len() + line.message.len()
}

impl Journal {
    fn with_record(&self, plugin: &str, change: impl FnOnce(&mut PluginRecord)) {
        let mut records = self.0.lock();
        match records.get_mut(plugin) {
            Some(record) => change(record),
            None => change(records.entry(plugin.into()).or_default()),
        }
    }

    pub(crate) fn count(&self, plugin: &str, time: Duration, failed: bool) {
        self.with_record(plugin, |PluginRecord { usage, .. }| {
            usage.calls += 1;
            usage.errors += u64::from(failed);
            usage.time += time;
        });
    }

    pub(crate) fn write(&self, plugin: &str, level: Level, source: &str, message: String) {
        let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let now = Timestamp::from_micros(0) + since_epoch;
        self.with_record(plugin, |PluginRecord { lines, bytes, .. }| {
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
        self.0.lock().iter().map(|(plugin, record)| (plugin.clone(), record.usage)).collect()
    }

    pub fn lines(&self, plugin: &str, after: Option<Timestamp>) -> Vec<LogLine> {
        let records = self.0.lock();
        let lines = records.get(plugin).into_iter().flat_map(|record| &record.lines);
        lines.filter(|line| Some(line.time) > after).cloned().collect()
    }

    /// Forgets the plugins that `is_deployed` does not know.
    pub fn retain(&self, is_deployed: impl Fn(&str) -> bool) {
        self.0.lock().retain(|plugin, _| is_deployed(plugin));
    }
}

/// The most bytes shown of one log line or error message.
const MAX_LINE_BYTES: usize = 2048;

/// Keeps `text` to one bounded line that cannot move a cursor or reorder what follows it.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::new();
    for c in text.chars() {
        if shown.len() >= MAX_LINE_BYTES {
            shown.push('…');
            break;
        }
        let rearranges = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || rearranges {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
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

    #[test]
    fn control_characters_are_escaped_and_the_rest_is_kept() {
        assert_eq!(printable("é \"a\"\n\x1b[2J\u{202e}"), r#"é "a"\n\u{1b}[2J\u{202e}"#);
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        assert_eq!(printable(&"é".repeat(MAX_LINE_BYTES)), "é".repeat(MAX_LINE_BYTES / 2) + "…");
        assert_eq!(printable(&"a".repeat(MAX_LINE_BYTES)), "a".repeat(MAX_LINE_BYTES));
    }
}
