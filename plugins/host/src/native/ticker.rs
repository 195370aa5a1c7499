//! Interrupts running plugins so that they check their deadlines.
//!
//! Compiled code compares the engine's epoch with its own at every loop and function entry. A
//! thread advances that epoch while calls run, and ends once they stop, so an idle node has none.

use std::sync::Arc;
use std::thread;

use foreshore_model::{Error, Result};
use parking_lot::Mutex;
use wasmtime::Engine;

use crate::limits::TICK;

/// The thread outlasts the last call by this many ticks, so that a stream of short calls keeps it.
const IDLE_TICKS: u32 = 10;

pub(crate) struct Ticker {
    engine: Engine,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    calls: usize,
    /// Since a call last ran.
    idle_ticks: u32,
    has_thread: bool,
}

/// Keeps the ticks coming until it is dropped.
pub(crate) struct TickGuard(Arc<Mutex<State>>);

impl Ticker {
    pub fn new(engine: Engine) -> Self {
        Self { engine, state: Arc::default() }
    }

    pub fn start(&self) -> Result<TickGuard> {
        let mut state = self.state.lock();
        if !state.has_thread {
            let (engine, shared) = (self.engine.clone(), Arc::clone(&self.state));
            let thread = thread::Builder::new().name("plugin-ticker".into());
            thread.spawn(move || tick(&engine, &shared)).map_err(|cause| {
                Error::unavailable(format!("cannot start the thread that times plugins: {cause}"))
            })?;
            state.has_thread = true;
        }
        state.calls += 1;
        Ok(TickGuard(self.state.clone()))
    }
}

impl Drop for TickGuard {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        (state.calls, state.idle_ticks) = (state.calls - 1, 0);
    }
}

fn tick(engine: &Engine, state: &Mutex<State>) {
    loop {
        thread::sleep(TICK);
        engine.increment_epoch();
        let mut state = state.lock();
        state.idle_ticks += u32::from(state.calls == 0);
        if state.calls == 0 && state.idle_ticks >= IDLE_TICKS {
            state.has_thread = false;
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_thread_lives_only_while_calls_run() {
        let ticker = Ticker::new(Engine::default());
        let has_thread = || ticker.state.lock().has_thread;
        assert!(!has_thread());
        for _ in 0..2 {
            let call = ticker.start().unwrap();
            assert!(has_thread());
            drop(call);
            while has_thread() {
                thread::yield_now();
            }
        }
    }
}
