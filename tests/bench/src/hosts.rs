//! Two hosts on this machine, and a long, lossy link between them.
//!
//! A proxy cannot make TCP lose packets, since it ends one connection and starts another. So each host
//! is a network namespace whose only way out is a TUN device, and a thread carries IP packets from one
//! device to the other. The namespaces have no names, and go with the last process in them.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use foreshore_tests::{Conditions, Lane};

/// The addresses of the two hosts, which mean nothing outside their namespaces.
pub const ADDRESSES: [&str; 2] = ["198.18.0.1", "198.18.0.2"];
const DEVICE: &str = "link0";
const TICK: Duration = Duration::from_micros(500);

/// A network namespace. The default is this process's own.
#[derive(Default)]
pub struct Host(Option<File>);

impl Host {
    /// Runs `work` on this host, where the processes that it starts then stay.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_a_thread(|| {
            if let Some(namespace) = &self.0 {
                system::enter(namespace).expect("the namespace can be entered");
            }
            work()
        })
    }

    /// A new one, and its end of the link.
    fn create(own: &str, other: &str) -> io::Result<(Self, File)> {
        on_a_thread(|| {
            let device = system::enter_new_namespace()?;
            ip("link set lo up")?;
            ip(&format!("address add {own} peer {other} dev {DEVICE}"))?;
            ip(&format!("link set {DEVICE} up txqueuelen 10000"))?;
            Ok((Self(Some(File::open("/proc/thread-self/ns/net")?)), device))
        })
    }
}

/// It stops when dropped.
pub struct Link {
    pub hosts: [Host; 2],
    is_stopped: Arc<AtomicBool>,
}

impl Link {
    /// It needs root, `/dev/net/tun` and `ip`. Packets keep their order.
    pub fn start(conditions: Conditions) -> io::Result<Self> {
        let [first, second] = ADDRESSES;
        let ((near, up), (far, down)) =
            (Host::create(first, second)?, Host::create(second, first)?);
        let is_stopped = Arc::new(AtomicBool::new(false));
        let stop = is_stopped.clone();
        thread::spawn(move || {
            let mut directions = [Direction::new(&up, &down, 1), Direction::new(&down, &up, 2)];
            while !stop.load(Ordering::Relaxed) {
                directions.iter_mut().for_each(|direction| direction.carry(&conditions));
                thread::sleep(TICK);
            }
        });
        Ok(Self { hosts: [near, far], is_stopped })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }
}

struct Direction<'a> {
    from: &'a File,
    to: &'a File,
    lane: Lane,
    in_flight: VecDeque<(Instant, Vec<u8>)>,
}

impl<'a> Direction<'a> {
    fn new(from: &'a File, to: &'a File, seed: u64) -> Self {
        Self { from, to, lane: Lane::new(seed), in_flight: VecDeque::new() }
    }

    /// Takes the packets that have been sent, and delivers those that are due.
    fn carry(&mut self, conditions: &Conditions) {
        let (now, mut packet) = (Instant::now(), [0; 2_048]);
        while let Ok(length) = self.from.read(&mut packet) {
            let due = self.lane.arrival(now, length, conditions);
            self.in_flight.extend(due.map(|due| (due, packet[..length].to_vec())));
        }
        while let Some((_, packet)) = self.in_flight.pop_front_if(|(due, _)| *due <= now) {
            // A packet that cannot be written is lost, as on any network.
            self.to.write_all(&packet).ok();
        }
    }
}

fn ip(words: &str) -> io::Result<()> {
    let has_worked = Command::new("ip").args(words.split(' ')).status()?.success();
    has_worked.then_some(()).ok_or_else(|| io::Error::other(format!("`ip {words}` failed")))
}

fn on_a_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let outcome = thread::scope(|threads| threads.spawn(work).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
mod system {
    use std::fs::File;
    use std::io;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::OpenOptionsExt;

    use super::DEVICE;

    pub fn enter(namespace: &File) -> io::Result<()> {
        // SAFETY: The file is open, and only this thread's namespace changes.
        check(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) })
    }

    /// Gives a TUN device in it.
    pub fn enter_new_namespace() -> io::Result<File> {
        // SAFETY: Only this thread's namespace changes.
        check(unsafe { libc::unshare(libc::CLONE_NEWNET) })?;
        let mut options = File::options();
        let device =
            options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
        // An `ifreq` starts with the name, which the flags follow.
        let mut request = [0u8; size_of::<libc::ifreq>()];
        let flags = (libc::IFF_TUN | libc::IFF_NO_PI) as u16;
        request[..DEVICE.len()].copy_from_slice(DEVICE.as_bytes());
        request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
        // SAFETY: The file is open, and the request is as large as the `ifreq` that the kernel copies.
        check(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) })?;
        Ok(device)
    }

    fn check(result: libc::c_int) -> io::Result<()> {
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::fs::File;
    use std::io::{self, ErrorKind};

    pub fn enter(_: &File) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    pub fn enter_new_namespace() -> io::Result<File> {
        Err(ErrorKind::Unsupported.into())
    }
}
