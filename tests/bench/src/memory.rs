//! A process's memory in bytes, as Linux reports it.

use std::time::Duration;

/// None once the process has ended.
fn read(pid: u32, field: &str) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(field))?;
    Some(line.trim_end_matches("kB").trim().parse::<f64>().ok()? * 1024.0)
}

const NEEDS: &str = "memory is read from /proc, which takes Linux and a process that is running";

/// Its code and libraries count.
pub fn resident(pid: u32) -> f64 {
    read(pid, "VmRSS:").expect(NEEDS)
}

/// Its heap and stacks.
pub fn heap(pid: u32) -> f64 {
    read(pid, "RssAnon:").expect(NEEDS)
}

/// The most that has ever been resident.
pub fn peak_resident(pid: u32) -> f64 {
    read(pid, "VmHWM:").expect(NEEDS)
}

/// The most that heap and stacks hold until `done` ends, looked at every 5 ms.
pub async fn peak_heap(pid: u32, done: impl Future) -> f64 {
    let mut peak = None;
    let sampling = async {
        loop {
            peak = read(pid, "RssAnon:").into_iter().chain(peak).reduce(f64::max);
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::select! {
        biased;
        () = sampling => {}
        _ = done => {}
    }
    peak.expect(NEEDS)
}
