//! The event loop and the clocks of a worker.

use std::time::Duration;

use js_sys::{Date, Function};
use wasm_bindgen::JsCast;
use wasm_bindgen::closure::Closure;
use web_sys::{MessageChannel, WorkerGlobalScope};
use web_time::Instant;

use super::{scheduler, suspension, time};

struct Host {
    scope: WorkerGlobalScope,
    channel: MessageChannel,
    on_microtask: Function,
    on_timer: Function,
}

thread_local! {
    static HOST: Host = Host::new();
}

impl Host {
    fn new() -> Self {
        let callback = |call: fn()| -> Function {
            Closure::<dyn Fn()>::new(call).into_js_value().unchecked_into()
        };
        let scope: WorkerGlobalScope = js_sys::global().unchecked_into();
        scope.set_ononline(Some(&callback(suspension::note_resumed)));
        let channel = MessageChannel::new().expect("every worker has message channels");
        channel.port1().set_onmessage(Some(&callback(scheduler::on_turn)));
        let (on_microtask, on_timer) = (callback(scheduler::run), callback(time::on_timer));
        Self { scope, channel, on_microtask, on_timer }
    }
}

pub(super) fn now() -> Instant {
    Instant::now()
}

/// The wall clock, in milliseconds.
pub(super) fn date() -> f64 {
    Date::now()
}

/// Calls [`scheduler::run`] as soon as the present event has been handled.
pub(super) fn queue_microtask() {
    HOST.with(|host| host.scope.queue_microtask(&host.on_microtask));
}

/// Calls [`scheduler::on_turn`] after the events that are waiting. It is a message to ourselves,
/// because browsers delay a nested `setTimeout(0)` by 4 ms.
pub(super) fn post_turn() {
    let posted = HOST.with(|host| host.channel.port2().post_message(&0.into()));
    posted.expect("a number can be posted");
}

/// Calls [`time::on_timer`] after about `delay`. Returns an id for [`clear_timer`].
pub(super) fn set_timer(delay: Duration) -> i32 {
    let millis = i32::try_from(delay.as_micros().div_ceil(1_000)).unwrap_or(i32::MAX);
    let set = HOST.with(|host| {
        host.scope.set_timeout_with_callback_and_timeout_and_arguments_0(&host.on_timer, millis)
    });
    set.expect("every worker has timers")
}

pub(super) fn clear_timer(id: i32) {
    HOST.with(|host| host.scope.clear_timeout_with_handle(id));
}
