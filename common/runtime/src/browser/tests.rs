use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::mpsc;

use super::scheduler::{LONGEST_IDLE_WAIT, SLICE};
use super::task::{AbortOnDropHandle, spawn, spawn_blocking, yield_now};
use super::time::{sleep, timeout};
use super::{Handle, host, new_runtime, resumptions, steady_clock, until_idle};

const MILLISECOND: Duration = Duration::from_millis(1);
const HOUR: Duration = Duration::from_hours(1);

fn run<T: Send + 'static>(test: impl Future<Output = T> + Send + 'static) -> T {
    let test = spawn(test);
    host::run();
    test.now_or_never().expect("the test waits for ever").unwrap()
}

/// Delivers messages as a port does, which queues the next only when it has handed one over.
fn deliver(to: mpsc::UnboundedSender<()>, count: usize, each: Duration) {
    if count > 0 {
        host::post(move || {
            host::spend(each);
            to.send(()).unwrap();
            deliver(to, count - 1, each);
        });
    }
}

/// The sizes of the batches in which a writer gets messages that each pass through a task first.
fn batches(count: usize, each: Duration) -> Vec<usize> {
    let ((port, mut messages), (writer, mut queue)) =
        (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    deliver(port, count, each);
    spawn(async move {
        while messages.recv().await.is_some() {
            writer.send(()).unwrap();
        }
    });
    run(async move {
        let mut batches = Vec::new();
        while queue.recv().await.is_some() {
            until_idle().await;
            batches.push(1 + std::iter::from_fn(|| queue.try_recv().ok()).count());
        }
        batches
    })
}

#[test]
fn messages_that_have_arrived_make_one_batch_with_no_timer() {
    assert_eq!(batches(100, Duration::ZERO), [100]);
    assert_eq!(host::timers_set(), 0);
}

#[test]
fn messages_that_never_pause_hold_a_batch_up_only_briefly() {
    let (batches, most) = (batches(100, MILLISECOND), LONGEST_IDLE_WAIT.as_millis() as usize + 2);
    assert_eq!(batches.iter().sum::<usize>(), 100);
    assert!(batches.iter().all(|size| *size <= most), "{batches:?}");
}

#[test]
fn a_busy_task_lets_events_in_after_a_slice() {
    let (started, has_arrived) = (host::now(), Arc::new(AtomicBool::new(false)));
    let event = has_arrived.clone();
    host::post(move || event.store(true, Relaxed));
    run(async move {
        while !has_arrived.load(Relaxed) && host::now() < started + 10 * SLICE {
            host::spend(MILLISECOND);
            yield_now().await;
        }
    });
    assert_eq!(host::now() - started, SLICE);
}

#[test]
fn timers_ring_in_order_and_on_time() {
    let (started, (rung, mut rings)) = (host::now(), mpsc::unbounded_channel());
    for millis in [30, 10, 20, 10, 0] {
        let rung = rung.clone();
        spawn(sleep(millis * MILLISECOND).map(move |()| rung.send(host::now() - started)));
    }
    host::run();
    let times = Vec::from_iter(std::iter::from_fn(|| rings.try_recv().ok()));
    assert_eq!(times, [0, 10, 10, 20, 30].map(|millis| millis * MILLISECOND));
}

#[test]
fn timeouts_that_are_not_reached_share_one_timer() {
    run(async {
        for _ in 0..100 {
            timeout(HOUR, spawn_blocking(|| host::spend(MILLISECOND))).await.unwrap().unwrap();
        }
        assert_eq!(host::timers_set(), 1);
        assert!(timeout(MILLISECOND, sleep(Duration::MAX)).await.is_err());
        assert_eq!(timeout(Duration::ZERO, async { 7 }).await, Ok(7));
    });
}

#[test]
fn a_runtime_drops_its_tasks_and_theirs_but_not_the_roots() {
    let (runtime, held) = (new_runtime("test", 1).unwrap(), Arc::new(()));
    let (handle, child) = (runtime.handle().clone(), held.clone());
    let parent = handle.spawn(async move {
        let apart = Handle::root().spawn(pending::<()>());
        (spawn(pending().map(move |()| drop(child))), apart)
    });
    let (child, apart) = run(parent).unwrap();
    assert_eq!((Arc::strong_count(&held), child.is_finished()), (2, false));
    drop(runtime);
    assert_eq!((Arc::strong_count(&held), child.is_finished()), (1, true));
    assert!(run(child).is_err() && run(handle.spawn(async {})).is_err());
    assert!(!apart.is_finished());
}

#[test]
fn a_task_can_stop_its_own_runtime() {
    let runtime = new_runtime("test", 1).unwrap();
    let task = runtime.handle().clone().spawn(async move {
        runtime.shutdown_background();
        yield_now().await;
    });
    assert!(run(task).is_err());
}

#[test]
fn dropping_a_guard_aborts_its_task() {
    let held = Arc::new(());
    let owned = held.clone();
    let guard = AbortOnDropHandle::new(spawn(pending().map(move |()| drop(owned))));
    host::run();
    assert_eq!(Arc::strong_count(&held), 2);
    drop(guard);
    host::run();
    assert_eq!(Arc::strong_count(&held), 1);
}

#[test]
fn the_steady_clock_counts_sleep_and_never_goes_back() {
    let (start, resumed) = (steady_clock(), resumptions());
    host::spend(HOUR);
    host::move_date(-7_200.0);
    assert_eq!((steady_clock() - start, resumed.has_changed().unwrap()), (HOUR, false));
    host::move_date(3_600.0);
    assert_eq!((steady_clock() - start, resumed.has_changed().unwrap()), (2 * HOUR, true));
}

#[test]
fn a_very_late_timer_shows_a_freeze() {
    let resumed = resumptions();
    run(sleep(HOUR));
    assert!(!resumed.has_changed().unwrap());
    host::post(|| host::spend(HOUR));
    run(sleep(MILLISECOND));
    assert!(resumed.has_changed().unwrap());
}
