//! One tab's requests.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use foreshore::{RequestId, Result, Timestamp};
use foreshore_bindings::javascript::{self, Reply, Request, Work};
use futures::future::{AbortHandle, FutureExt, abortable, ready};
use js_sys::{Promise, Uint8Array};
use wasm_bindgen::prelude::*;

use crate::database::Database;
use crate::promise;

/// To free it cancels its requests and ends its subscriptions.
#[wasm_bindgen]
#[derive(Default)]
pub struct Connection {
    shared: Arc<javascript::Connection>,
    is_owner: bool,
    waiting: Rc<RefCell<BTreeMap<u64, AbortHandle>>>,
    /// Used again for each reply that is ready at once, so that a get allocates none.
    reply: Reply,
}

#[wasm_bindgen]
impl Connection {
    #[wasm_bindgen(constructor)]
    pub fn new() -> Self {
        Self::default()
    }

    /// Resolves with a [`Database`], whose requests for a token come to this connection.
    pub fn open(&self, request: &[u8], store_id: Option<String>) -> Promise {
        let opening = Database::open(&self.shared, request, store_id);
        promise(async move { Ok(opening?.await?.into()) })
    }

    /// `is_owner` says whether it is the worker's own tab.
    pub fn attach(&mut self, database: &Database, is_owner: bool) {
        self.shared.attach(database.db());
        self.is_owner = is_owner;
    }

    /// Returns the reply, or a promise of it, which resolves with nothing if the request is cancelled.
    /// `created` and `nonce` are the id of a write that the tab may send again, and `is_repeat` says
    /// that it is doing so.
    pub fn start(
        &mut self,
        number: f64,
        request: &[u8],
        created: Option<f64>,
        nonce: Option<u64>,
        is_repeat: Option<bool>,
    ) -> JsValue {
        let created = created.map(|micros| Timestamp::from_micros(micros as i64));
        let id = created.zip(nonce).map(|(created, nonce)| RequestId::Generated { created, nonce });
        match self.begin(request, id, is_repeat == Some(true)) {
            Ok(None) => copy(&self.reply),
            Ok(Some(mut work)) => match (&mut work).now_or_never() {
                Some(reply) => copy(&reply.unwrap_or_else(Reply::from)),
                None => self.wait(number as u64, work).into(),
            },
            Err(error) => copy(&error.into()),
        }
    }

    pub fn cancel(&self, number: f64) {
        if let Some(request) = self.waiting.borrow().get(&(number as u64)) {
            request.abort();
        }
    }
}

impl Connection {
    fn begin(
        &mut self,
        request: &[u8],
        id: Option<RequestId>,
        is_repeat: bool,
    ) -> Result<Option<Work>> {
        let mut request = Request::parse(request)?;
        if request.method == "is_embedded" && !self.is_owner {
            return Ok(Some(ready(Ok(Reply::of_json("false"))).boxed()));
        }
        (request.id, request.is_repeat) = (id, is_repeat);
        self.shared.start(request, &mut self.reply)
    }

    fn wait(&self, number: u64, work: Work) -> Promise {
        let ((work, handle), waiting) = (abortable(work), self.waiting.clone());
        waiting.borrow_mut().insert(number, handle);
        promise(async move {
            let reply = work.await.map(|reply| reply.unwrap_or_else(Reply::from));
            waiting.borrow_mut().remove(&number);
            Ok(reply.map_or(JsValue::UNDEFINED, |reply| copy(&reply)))
        })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.shared.detach();
        self.waiting.borrow().values().for_each(AbortHandle::abort);
    }
}

fn copy(reply: &Reply) -> JsValue {
    Uint8Array::from(reply.as_bytes()).into()
}
