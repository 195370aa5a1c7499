//! What a worker has open: an edge in its store, or a client of a remote node.

use std::pin::pin;
use std::time::Duration;

use foreshore::{Db, EdgeOptions, Error, Result};
use foreshore_bindings::javascript::{self, Request};
use futures::future::{LocalBoxFuture, pending, select};
use js_sys::Promise;
use wasm_bindgen::prelude::*;

use crate::promise;
use crate::store::Store;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[wasm_bindgen]
pub struct Database {
    db: Db,
    store: Option<Store>,
    store_id: Option<String>,
}

impl Database {
    /// Reads the request `open` or `sign_in`. Tokens are asked for through `connection`.
    pub(crate) fn open(
        connection: &javascript::Connection,
        request: &[u8],
        store_id: Option<String>,
    ) -> Result<LocalBoxFuture<'static, Result<Self>>> {
        let Request { method, timeout, arguments: mut given, .. } = Request::parse(request)?;
        if method == "open" {
            let defaults = EdgeOptions::new(given.text()?);
            let options = connection.read_edge_options(&mut given, defaults)?;
            return Ok(Box::pin(async move {
                let (store, db, id) = Store::open(options, store_id.as_deref()).await?;
                Ok(Self { db, store: Some(store), store_id: Some(id) })
            }));
        }
        let user = connection.read_sign_in(&mut given)?;
        let user = user.ok_or_else(|| Error::invalid("signing in takes the cluster's URL"))?;
        Ok(Box::pin(async move {
            let db = Db::sign_in_within(user, timeout.unwrap_or(CONNECT_TIMEOUT)).await?;
            Ok(Self { db, store: None, store_id: None })
        }))
    }

    pub(crate) fn db(&self) -> Db {
        self.db.clone()
    }
}

#[wasm_bindgen]
impl Database {
    #[wasm_bindgen(js_name = storeId)]
    pub fn store_id(&self) -> Option<String> {
        self.store_id.clone()
    }

    /// The core's time in milliseconds, as well as the edge knows it.
    pub fn now(&self) -> Option<f64> {
        self.db.edge().map(|edge| edge.now().as_micros() as f64 / 1e3)
    }

    /// The newest position that a reply has shown, unless the store has it.
    pub fn seen(&self) -> Option<String> {
        let stored = self.db.local().map(|view| view.position());
        self.db.position().filter(|seen| Some(*seen) != stored).map(|seen| seen.to_string())
    }

    /// Takes what an earlier worker's `seen` gave.
    pub fn saw(&self, position: &str) {
        self.db.saw(position.parse().ok());
    }

    /// Whether the edge has failed, or has been stopped by signing out, which can still fail after that.
    #[wasm_bindgen(js_name = hasStopped)]
    pub fn has_stopped(&self) -> bool {
        self.db.edge().is_some_and(|edge| edge.has_stopped())
    }

    /// Resolves, with the cause, if the edge or its store fails and must be closed.
    pub fn fault(&self) -> Promise {
        let (db, store) = (self.db(), self.store.as_ref().map(Store::failed));
        promise(async move {
            let Some((edge, store)) = db.edge().zip(store) else { return pending().await };
            let (edge, store) = (pin!(edge.failed()), pin!(store));
            let (cause, _) = select(edge, store).await.factor_first();
            Ok(cause.message().into())
        })
    }

    pub fn close(&mut self) -> Promise {
        let (db, store) = (self.db(), self.store.take());
        promise(async move {
            db.close().await;
            if let Some(store) = store
                && let Err(error) = store.close().await
            {
                tracing::warn!("{error}");
            }
            Ok(JsValue::UNDEFINED)
        })
    }
}
