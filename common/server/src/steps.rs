//! Running a computation that is made of [steps](foreshore_model::steps).
//!
//! Natively it gets a thread. In a browser it shares the one thread, a few milliseconds at a time.

#[cfg(target_arch = "wasm32")]
pub use browser::*;
#[cfg(not(target_arch = "wasm32"))]
pub use native::*;

#[cfg(not(target_arch = "wasm32"))]
mod native {
    use foreshore_model::Result;
    use foreshore_model::steps::finish;

    /// As [`crate::blocking`].
    pub async fn blocking<F: Future<Output = Result<()>> + 'static>(
        work: impl FnOnce() -> F + Send + 'static,
    ) -> Result<()> {
        crate::blocking(move || finish(work())).await
    }

    /// As [`crate::in_background`].
    pub async fn in_background<F: Future<Output = Result<()>> + 'static>(
        name: &str,
        work: impl FnOnce() -> F + Send + 'static,
    ) -> Result<()> {
        crate::in_background(name, move || finish(work())).await
    }
}

#[cfg(target_arch = "wasm32")]
mod browser {
    use std::time::Duration;

    use foreshore_model::Result;
    use foreshore_runtime::time::Instant;
    use foreshore_runtime::until_idle;
    use futures::FutureExt;
    use futures::future::LocalBoxFuture;

    /// How long a request may wait for the computation, beyond its longest step.
    const SLICE: Duration = Duration::from_millis(4);

    /// A computation holds locks between its steps, and a task has to be `Send`.
    struct OnOneThread(LocalBoxFuture<'static, Result<()>>);

    #[cfg(not(target_feature = "atomics"))]
    #[expect(unsafe_code)]
    // SAFETY: without atomics, a module has no other thread.
    unsafe impl Send for OnOneThread {}

    impl OnOneThread {
        fn run_slice(&mut self) -> Option<Result<()>> {
            let end = Instant::now() + SLICE;
            loop {
                let outcome = (&mut self.0).now_or_never();
                if outcome.is_some() || Instant::now() >= end {
                    return outcome;
                }
            }
        }
    }

    pub async fn blocking<F: Future<Output = Result<()>> + 'static>(
        work: impl FnOnce() -> F + Send + 'static,
    ) -> Result<()> {
        let mut work = OnOneThread(Box::pin(work()));
        loop {
            until_idle().await;
            if let Some(outcome) = work.run_slice() {
                return outcome;
            }
        }
    }

    pub async fn in_background<F: Future<Output = Result<()>> + 'static>(
        _name: &str,
        work: impl FnOnce() -> F + Send + 'static,
    ) -> Result<()> {
        blocking(work).await
    }
}
