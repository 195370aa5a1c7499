//! A bound on the work that unknown keys can cause.
//!
//! Anyone can sign a token with a key of their own, and only a fetch tells it from a rotation. So each
//! issuer has one attempt under way at most, and a small allowance of them that refills with time.
//! Beyond that, the caller gets the last attempt's outcome.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Position, Result};
use foreshore_runtime::time::Instant;
use foreshore_state::Catalog;
use parking_lot::Mutex;

type Shared = Arc<tokio::sync::Mutex<Attempts>>;

pub struct KeyRefreshes {
    interval: Duration,
    burst: u32,
    by_issuer: Mutex<HashMap<String, Shared>>,
}

struct Attempts {
    /// When the allowance will be full again.
    full_at: Instant,
    last: Result<Position>,
}

impl KeyRefreshes {
    /// It allows `burst` attempts at once, and then one in each `interval`.
    pub fn new(interval: Duration, burst: u32) -> Self {
        Self { interval, burst, by_issuer: Mutex::default() }
    }

    /// Makes the attempt if the allowance has room for it.
    pub async fn run_limited(
        &self,
        catalog: &Catalog,
        issuer: &str,
        attempt: impl Future<Output = Result<Position>>,
    ) -> Result<Position> {
        let attempts = self.of(catalog, issuer)?;
        let mut attempts = attempts.lock().await;
        let now = Instant::now();
        let full_at = attempts.full_at.max(now) + self.interval;
        if full_at > now + self.interval * self.burst {
            return attempts.last.clone();
        }
        attempts.full_at = full_at;
        attempts.make(attempt).await
    }

    /// Makes the attempt in its turn, for a caller that keeps to a schedule of its own.
    pub async fn run(
        &self,
        catalog: &Catalog,
        issuer: &str,
        attempt: impl Future<Output = Result<Position>>,
    ) -> Result<Position> {
        let attempts = self.of(catalog, issuer)?;
        let mut attempts = attempts.lock().await;
        attempts.make(attempt).await
    }

    fn of(&self, catalog: &Catalog, issuer: &str) -> Result<Shared> {
        catalog.issuer(issuer)?;
        let mut by_issuer = self.by_issuer.lock();
        by_issuer.retain(|name, _| catalog.issuers.contains_key(name));
        let first = || Attempts { full_at: Instant::now(), last: Ok(Position::ORIGIN) };
        Ok(by_issuer.entry(issuer.into()).or_insert_with(|| Arc::new(first().into())).clone())
    }
}

impl Attempts {
    async fn make(&mut self, attempt: impl Future<Output = Result<Position>>) -> Result<Position> {
        // In case it is dropped.
        self.last = Err(Error::unavailable("the last attempt to fetch the keys did not finish"));
        self.last = attempt.await;
        self.last.clone()
    }
}
