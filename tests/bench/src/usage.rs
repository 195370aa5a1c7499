//! What a node takes of the machine, as Linux reports it. Sizes are in bytes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use nix::time::ClockId;

/// None once the process has ended.
fn read(pid: u32, field: &str) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(field))?;
    Some(line.trim_end_matches("kB").trim().parse::<f64>().ok()? * 1024.0)
}

const NEEDS: &str = "reading usage takes Linux, and a process that is running";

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
    peak(|| read(pid, "RssAnon:"), Duration::from_millis(5), done).await.expect(NEEDS)
}

/// The most that a folder takes until `done` ends, looked at every 50 ms.
pub async fn peak_on_disk(path: &Path, done: impl Future) -> f64 {
    peak(|| Some(on_disk(path)), Duration::from_millis(50), done).await.unwrap_or_default()
}

async fn peak(look: impl Fn() -> Option<f64>, every: Duration, done: impl Future) -> Option<f64> {
    let mut peak = None;
    let sampling = async {
        loop {
            peak = look().into_iter().chain(peak).reduce(f64::max);
            tokio::time::sleep(every).await;
        }
    };
    tokio::select! {
        biased;
        () = sampling => {}
        _ = done => {}
    }
    peak
}

/// Seconds on any processor, of all its threads. `/proc` would give only hundredths.
pub fn processor_time(pid: u32) -> f64 {
    // The id that `clock_getcpuclockid` gives on Linux.
    let clock = ClockId::from_raw(((!pid << 3) | 2) as _);
    Duration::from(clock.now().expect(NEEDS)).as_secs_f64()
}

/// The processor time that a process takes until `work` ends.
pub async fn processor_time_during(pid: u32, work: impl Future) -> f64 {
    let before = processor_time(pid);
    work.await;
    processor_time(pid) - before
}

/// The blocks that a file or a folder takes. A file that is removed meanwhile counts for nothing.
pub fn on_disk(path: &Path) -> f64 {
    let own = fs::symlink_metadata(path).map_or(0, |it| it.blocks() * 512) as f64;
    let inside = fs::read_dir(path).into_iter().flatten().flatten();
    own + inside.map(|entry| on_disk(&entry.path())).sum::<f64>()
}
