//! An event loop for tests, whose clocks move only when they are told to.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use web_time::Instant;

use super::{scheduler, time};

type Event = Box<dyn FnOnce()>;

struct Host {
    now: Instant,
    date: f64,
    microtasks: usize,
    events: VecDeque<Event>,
    timers: BTreeMap<i32, Instant>,
    timers_set: i32,
}

thread_local! {
    static HOST: RefCell<Host> = RefCell::new(Host {
        now: Instant::now(),
        date: 1e12,
        microtasks: 0,
        events: VecDeque::new(),
        timers: BTreeMap::new(),
        timers_set: 0,
    });
}

pub(super) fn now() -> Instant {
    HOST.with_borrow(|host| host.now)
}

pub(super) fn date() -> f64 {
    HOST.with_borrow(|host| host.date)
}

pub(super) fn queue_microtask() {
    HOST.with_borrow_mut(|host| host.microtasks += 1);
}

pub(super) fn post_turn() {
    post(scheduler::on_turn);
}

pub(super) fn set_timer(delay: Duration) -> i32 {
    HOST.with_borrow_mut(|host| {
        host.timers_set += 1;
        host.timers.insert(host.timers_set, host.now + delay);
        host.timers_set
    })
}

pub(super) fn clear_timer(id: i32) {
    HOST.with_borrow_mut(|host| host.timers.remove(&id));
}

pub(super) fn post(event: impl FnOnce() + 'static) {
    HOST.with_borrow_mut(|host| host.events.push_back(Box::new(event)));
}

pub(super) fn timers_set() -> i32 {
    HOST.with_borrow(|host| host.timers_set)
}

/// Moves both clocks.
pub(super) fn spend(time: Duration) {
    HOST.with_borrow_mut(|host| host.now += time);
    move_date(time.as_secs_f64());
}

pub(super) fn move_date(seconds: f64) {
    HOST.with_borrow_mut(|host| host.date += seconds * 1e3);
}

/// Runs microtasks, events and timers until there are none.
pub(super) fn run() {
    loop {
        if HOST.with_borrow_mut(|host| std::mem::take(&mut host.microtasks)) > 0 {
            scheduler::run();
        } else if let Some(event) = HOST.with_borrow_mut(|host| host.events.pop_front()) {
            event();
        } else if let Some((_, due)) = HOST.with_borrow_mut(|host| host.timers.pop_first()) {
            spend(due.saturating_duration_since(now()));
            time::on_timer();
        } else {
            return;
        }
    }
}
