//! A client's requests and their retries. All the clients share one session, as clones of a handle do.

use std::rc::Rc;

use foreshore_model::{ErrorKind, RequestId, Result};

use crate::consensus::SimulatedCore;
use crate::scheduler::Host;
use crate::world::{START, World};

/// One attempt at a request, as it reaches a core.
#[derive(Clone)]
pub struct Attempt {
    pub id: RequestId,
    pub heard: Option<u32>,
    pub is_repeat: bool,
}

/// An id outside any session.
pub fn lone_id(world: &World) -> RequestId {
    let (created, nonce) = (START + world.elapsed(), world.rng.number());
    match world.rng.chance(0.2) {
        true => RequestId::Named(nonce.to_string()),
        false => RequestId::Generated { created, nonce },
    }
}

/// Repeats a request until it has an answer, starting at voter `first_asked` if there is one.
pub async fn send<T: 'static>(
    world: &Rc<World>,
    mut first_asked: Option<usize>,
    request: impl AsyncFnOnce(SimulatedCore, Attempt) -> Result<T> + Clone + 'static,
) -> Result<T> {
    let (id, heard) = if world.rng.chance(0.3) {
        (lone_id(world), None)
    } else {
        let now = START + world.elapsed();
        let (id, heard) = world.session.borrow_mut().next(now, || world.rng.number());
        (id, Some(heard))
    };
    let attempt = |is_repeat| {
        // A relay of the last release drops `heard`.
        let heard = heard.filter(|_| world.rng.chance(0.8));
        let (request, attempt) = (request.clone(), Attempt { id: id.clone(), heard, is_repeat });
        async move |core: SimulatedCore| request(core, attempt).await
    };
    let mut is_in_doubt = false;
    let answer = loop {
        let answer = match first_asked.take() {
            Some(voter) => world.ask_voter(Host::Outside, voter, attempt(is_in_doubt)).await,
            None => world.ask_core(Host::Outside, attempt(is_in_doubt)).await,
        };
        match answer {
            Err(error) if error.is_transient() => {
                is_in_doubt |= error.kind() == ErrorKind::OutcomeUnknown;
                world.pause(1..40).await;
            }
            answer => break answer,
        }
    };
    if !is_in_doubt {
        world.session.borrow_mut().hear(&id);
    }
    if world.rng.chance(0.3) {
        let stray = attempt(false);
        world.spawn(Host::Outside, async move |world| {
            world.pause(0..800).await;
            let answer = world.ask_core(Host::Outside, stray).await;
            if answer.is_err_and(|error| error.message().contains("outcome is forgotten")) {
                world.note("stray attempt refused", "");
            }
        });
    }
    answer
}
