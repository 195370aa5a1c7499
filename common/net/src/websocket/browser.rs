//! The browser's own WebSocket, which also does TLS and proxies.
//!
//! It has no way to stop receiving, and no event for room to send. QUIC's flow control bounds what
//! arrives, and a sender that is ahead looks again after a moment.

use std::collections::BTreeMap;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::{Error, Result};
use foreshore_runtime::resumptions;
use foreshore_runtime::time::{Instant, Sleep, sleep};
use futures::FutureExt;
use js_sys::{ArrayBuffer, Function, Uint8Array};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use wasm_bindgen::closure::Closure;
use wasm_bindgen::{JsCast, JsValue};
use web_sys::{BinaryType, MessageEvent, WebSocket, WorkerGlobalScope};

use super::socket::Messages;
use super::url::WebSocketUrl;

/// The most that waits in the browser to be sent. Acknowledgements wait behind it.
const SEND_BUFFER: u32 = 64 << 10;
const SEND_POLL: Duration = Duration::from_millis(2);
/// Browsers delay new WebSockets for longer after each that fails, which would slow the return from
/// being offline. But a browser that says it is offline may still reach a node, so it tries this often.
const OFFLINE_INTERVAL: Duration = Duration::from_secs(15);

/// When each URL may be tried again, for those that have failed while the browser was offline.
static HELD_UNTIL: Mutex<BTreeMap<String, Instant>> = Mutex::new(BTreeMap::new());

pub(crate) async fn open(url: &WebSocketUrl) -> Result<Box<dyn Messages>> {
    let (url, mut resumed) = (url.to_string(), resumptions());
    let offline = || Error::unavailable("the browser is offline");
    HELD_UNTIL.lock().retain(|_, until| !is_online() && Instant::now() < *until);
    if HELD_UNTIL.lock().contains_key(&url) {
        return Err(offline());
    }
    loop {
        let mut socket = BrowserSocket::new(&url)?;
        let first = tokio::select! {
            biased;
            first = socket.events.recv() => first,
            // This attempt may be waiting on a network that has gone.
            _ = resumed.changed() => continue,
        };
        return match first {
            Some(Event::Opened) => Ok(Box::new(socket)),
            _ if is_online() => Err(Error::unavailable(
                "the WebSocket did not open, and only the browser's console says why; check that \
                 the node is running, and that the browser trusts its certificate",
            )),
            _ => {
                HELD_UNTIL.lock().insert(url.clone(), Instant::now() + OFFLINE_INTERVAL);
                Err(offline())
            }
        };
    }
}

fn is_online() -> bool {
    js_sys::global().unchecked_into::<WorkerGlobalScope>().navigator().on_line()
}

enum Event {
    Opened,
    Binary(Bytes),
    Text,
    /// Every failure ends in this too.
    Closed,
}

impl Event {
    fn of_message(event: JsValue) -> Self {
        match event.unchecked_into::<MessageEvent>().data().dyn_into::<ArrayBuffer>() {
            Ok(data) => Self::Binary(Uint8Array::new(&data).to_vec().into()),
            Err(_) => Self::Text,
        }
    }
}

struct BrowserSocket {
    socket: WebSocket,
    events: mpsc::UnboundedReceiver<Event>,
    /// Set while the browser has too much to send.
    pause: Option<Sleep>,
}

impl BrowserSocket {
    fn new(url: &str) -> Result<Self> {
        let socket = WebSocket::new(url).map_err(refused)?;
        let (sender, events) = mpsc::unbounded_channel();
        // The garbage collector frees these with the socket.
        let handler = |read: fn(JsValue) -> Event| -> Function {
            let sender = sender.clone();
            let handle = move |event| drop(sender.send(read(event)));
            Closure::<dyn Fn(JsValue)>::new(handle).into_js_value().unchecked_into()
        };
        socket.set_binary_type(BinaryType::Arraybuffer);
        socket.set_onopen(Some(&handler(|_| Event::Opened)));
        socket.set_onmessage(Some(&handler(Event::of_message)));
        socket.set_onclose(Some(&handler(|_| Event::Closed)));
        Ok(Self { socket, events, pause: None })
    }
}

impl Messages for BrowserSocket {
    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<Result<Bytes>> {
        Poll::Ready(match ready!(self.events.poll_recv(cx)) {
            Some(Event::Binary(message)) => Ok(message),
            Some(Event::Text) => Err(Error::unavailable("the WebSocket carried text")),
            _ => Err(Error::unavailable("the WebSocket was closed")),
        })
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        while self.socket.buffered_amount() >= SEND_BUFFER {
            ready!(self.pause.get_or_insert_with(|| sleep(SEND_POLL)).poll_unpin(cx));
            self.pause = None;
        }
        Poll::Ready(Ok(()))
    }

    fn send(&mut self, message: Bytes) -> Result<()> {
        self.socket.send_with_u8_array(&message).map_err(refused)
    }
}

impl Drop for BrowserSocket {
    /// What has been sent still leaves first.
    fn drop(&mut self) {
        self.socket.close().ok();
    }
}

/// For an exception, as when a page from `https` names a `ws` URL.
fn refused(thrown: JsValue) -> Error {
    let why = thrown.dyn_ref::<js_sys::Error>().map(|error| String::from(error.message()));
    Error::unavailable(format!("the browser refused the WebSocket: {}", why.unwrap_or_default()))
}
