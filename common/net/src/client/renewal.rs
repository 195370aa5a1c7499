//! Replacing the token of a user's connection before the node closes it.

use std::time::Duration;

use foreshore_model::Result;
use foreshore_protocol::{Request, TypedRequest, requests};
use foreshore_runtime::time::timeout;
use tokio::sync::{Mutex, watch};

use super::session::{Session, WeakSession};
use crate::user::{User, UserToken, is_refusal};

const TIMEOUT: Duration = Duration::from_secs(10);
const SHORTEST_DELAY: Duration = Duration::from_millis(250);

/// How long to wait before the next attempt, when the token has `left` to live. `random` is from 0 to
/// 1, and keeps users who signed in together from renewing together.
///
/// An attempt may fail, or bring the same token from a cache. Each waits for a share of what is left,
/// so they come closer together as the end nears, and are few in all.
pub fn renewal_delay(left: Duration, random: f64) -> Duration {
    left.mul_f64(0.5 + 0.2 * random).max(SHORTEST_DELAY)
}

/// The user of a connection, and the token that its node has.
#[derive(Debug)]
pub(super) struct Presented {
    pub user: User,
    token: watch::Sender<UserToken>,
    /// Held through a renewal, so that an older token never reaches the node after a newer one.
    renewing: Mutex<()>,
}

impl Presented {
    pub fn new(user: User, token: UserToken) -> Self {
        Self { user, token: watch::Sender::new(token), renewing: Mutex::new(()) }
    }

    /// Has the node of `session` go by the user's newest token from now on.
    pub async fn renew(&self, session: &Session) -> Result<()> {
        let _renewing = self.renewing.lock().await;
        let token = self.user.newest()?;
        if *self.token.borrow() == token {
            return Ok(());
        }
        let reply = session.request(Request::RenewToken(token.jwt.clone()), TIMEOUT).await;
        let renewed = reply.and_then(requests::RenewToken::output).and_then(|signed_in| {
            self.user.accepted(&token, signed_in, session.now())?;
            self.token.send_replace(token.clone());
            Ok(())
        });
        if renewed.as_ref().is_err_and(is_refusal) {
            self.user.refused(&token);
        }
        renewed.map_err(|error| error.context("cannot renew the user's token"))
    }
}

/// Runs until the session is dropped, and does not keep it open while it waits for the callback.
pub(super) async fn run(session: WeakSession) -> Option<()> {
    let (user, mut presented) = {
        let session = session.upgrade()?;
        let presented = session.presented()?;
        (presented.user.clone(), presented.token.subscribe())
    };
    loop {
        let old = presented.borrow_and_update().clone();
        let left = old.expires_at.since(session.upgrade()?.now());
        let delay = renewal_delay(left, rand::random());
        if let Ok(changed) = timeout(delay, presented.changed()).await {
            changed.ok()?;
            continue;
        }
        let renewed = match user.successor(&old).await {
            Ok(_) => {
                let session = session.upgrade()?;
                session.presented()?.renew(&session).await
            }
            Err(failure) => Err(failure),
        };
        user.note_renewal(renewed.err());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attempts_start_well_before_the_end_and_are_few() {
        let life = Duration::from_hours(1);
        for random in [0.0, 1.0] {
            assert!((life / 3..life * 3 / 4).contains(&renewal_delay(life, random)));
            let rest = |left: &Duration| left.checked_sub(renewal_delay(*left, random));
            let attempts = std::iter::successors(rest(&life), rest).count();
            assert!((5..=15).contains(&attempts), "{attempts}");
        }
    }
}
