//! A socket for QUIC, over a stream of messages.
//!
//! A message holds one or more datagrams, each after its length as two bytes, big-endian.
//!
//! No task belongs to the socket. The connection's task puts datagrams in a short queue, and waits
//! when that is full. The endpoint's task, which polls for datagrams, also sends what is queued. All
//! that was queued in between thus leaves in few messages, and none waits for a timer.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, mem};

use bytes::{Buf, Bytes};
use foreshore_model::{Error, Result};
use parking_lot::Mutex;
use quinn::udp::{RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, UdpPoller};
use tokio::sync::watch;

/// About one TLS record. Nothing in a message can be read until all of it has arrived, so with larger
/// ones a slow link would seem silent.
pub(crate) const MAX_MESSAGE: usize = 16 << 10;
const QUEUED_MESSAGES: usize = 4;
const LENGTH_BYTES: usize = 2;

/// An open WebSocket, which closes when dropped. Only one task calls it.
pub(crate) trait Messages: Send {
    /// The next binary message. The end of the stream is an error.
    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<Result<Bytes>>;

    /// Passes on what has been sent, and is ready when there is room for another message.
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>>;

    fn send(&mut self, message: Bytes) -> Result<()>;
}

pub(crate) struct MessageSocket {
    peer: SocketAddr,
    /// None once it has ended. Locked before `queue`.
    link: Mutex<Option<Link>>,
    queue: Mutex<Queue>,
    cause: watch::Sender<Option<Error>>,
}

struct Link {
    messages: Box<dyn Messages>,
    /// The rest of the last message.
    unread: Bytes,
}

#[derive(Default)]
struct Queue {
    messages: VecDeque<Vec<u8>>,
    /// From then on, datagrams are dropped.
    has_ended: bool,
    /// The endpoint's task, while it waits for something to send.
    endpoint: Option<Waker>,
    /// The connection's task, while it waits for room.
    connection: Option<Waker>,
}

impl Queue {
    fn is_full(&self) -> bool {
        self.messages.len() >= QUEUED_MESSAGES
    }

    fn push(&mut self, datagram: &[u8]) {
        let bytes = LENGTH_BYTES + datagram.len();
        let last = self.messages.pop_back_if(|last| last.len() + bytes <= MAX_MESSAGE);
        let mut message = last.unwrap_or_else(|| Vec::with_capacity(2 * bytes));
        message.extend_from_slice(&(datagram.len() as u16).to_be_bytes());
        message.extend_from_slice(datagram);
        self.messages.push_back(message);
        wake(&mut self.endpoint);
    }

    fn pop(&mut self, cx: &Context<'_>) -> Option<Vec<u8>> {
        let message = self.messages.pop_front();
        match message {
            Some(_) => wake(&mut self.connection),
            None => self.endpoint = Some(cx.waker().clone()),
        }
        message
    }
}

fn wake(task: &mut Option<Waker>) {
    if let Some(task) = task.take() {
        task.wake();
    }
}

impl MessageSocket {
    pub fn new(messages: Box<dyn Messages>, peer: SocketAddr) -> Arc<Self> {
        let link = Mutex::new(Some(Link { messages, unread: Bytes::new() }));
        Arc::new(Self { peer, link, queue: Mutex::default(), cause: watch::Sender::new(None) })
    }

    pub fn ended(&self) -> Ended {
        Ended(self.cause.subscribe())
    }

    /// Closes the WebSocket, and drops what is queued.
    pub fn close(&self, cause: Error) {
        if self.link.lock().take().is_some() {
            let ended = Queue { has_ended: true, ..Queue::default() };
            let mut last = mem::replace(&mut *self.queue.lock(), ended);
            wake(&mut last.connection);
            self.cause.send_replace(Some(cause));
        }
    }

    fn send_queued(&self, messages: &mut dyn Messages, cx: &mut Context<'_>) -> Result<()> {
        for _ in 0..=QUEUED_MESSAGES {
            if messages.poll_ready(cx)?.is_pending() {
                return Ok(());
            }
            let Some(message) = self.queue.lock().pop(cx) else { return Ok(()) };
            messages.send(message.into())?;
        }
        // Another thread keeps filling the queue, and receiving must have its turn.
        cx.waker().wake_by_ref();
        Ok(())
    }

    /// Sends what it can, and gives the length of the next datagram, which it copies into `buffer`.
    fn poll_datagram(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        let mut link = self.link.lock();
        let Some(Link { messages, unread }) = &mut *link else { return Poll::Pending };
        if unread.is_empty() {
            self.send_queued(messages.as_mut(), cx)?;
            *unread = ready!(messages.poll_receive(cx))?;
        }
        let length = unread.try_get_u16().map_or(0, usize::from);
        if length == 0 || length > unread.len().min(buffer.len()) {
            return Poll::Ready(Err(Error::unavailable("a WebSocket message is malformed")));
        }
        unread.copy_to_slice(&mut buffer[..length]);
        if unread.is_empty() {
            // So that the WebSocket can use its buffer again.
            *unread = Bytes::new();
        }
        Poll::Ready(Ok(length))
    }
}

impl AsyncUdpSocket for MessageSocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Poller(self))
    }

    /// A transmit is one datagram, since the socket offers no segmentation.
    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let mut queue = self.queue.lock();
        if queue.is_full() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        if !queue.has_ended {
            queue.push(transmit.contents);
        }
        Ok(())
    }

    /// It never fails, since quinn would log that as a fault, and hide the cause from the connection.
    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        match ready!(self.poll_datagram(cx, &mut buffers[0])) {
            Ok(len) => {
                meta[0] = RecvMeta { addr: self.peer, len, stride: len, ..RecvMeta::default() };
                Poll::Ready(Ok(1))
            }
            Err(cause) => {
                self.close(cause);
                Poll::Pending
            }
        }
    }

    /// quinn reads only the address's family.
    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.peer)
    }
}

impl fmt::Debug for MessageSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MessageSocket")
    }
}

#[derive(Debug)]
struct Poller(Arc<MessageSocket>);

impl UdpPoller for Poller {
    fn poll_writable(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut queue = self.0.queue.lock();
        if queue.is_full() {
            queue.connection = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(Ok(()))
    }
}

/// Waits for a socket's end, without keeping it open.
#[derive(Clone, Debug)]
pub(crate) struct Ended(watch::Receiver<Option<Error>>);

impl Ended {
    pub async fn cause(&self) -> Error {
        let mut changes = self.0.clone();
        let cause = changes.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        cause.unwrap_or_else(|| Error::unavailable("the WebSocket was closed"))
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    /// Both directions of a WebSocket, as its peer sees them.
    #[derive(Clone, Default)]
    struct Wire(Arc<Mutex<Traffic>>);

    #[derive(Default)]
    struct Traffic {
        arriving: VecDeque<Bytes>,
        sent: Vec<Bytes>,
        is_stalled: bool,
    }

    impl Messages for Wire {
        fn poll_receive(&mut self, _: &mut Context<'_>) -> Poll<Result<Bytes>> {
            self.0.lock().arriving.pop_front().map_or(Poll::Pending, |it| Poll::Ready(Ok(it)))
        }

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
            if self.0.lock().is_stalled { Poll::Pending } else { Poll::Ready(Ok(())) }
        }

        fn send(&mut self, message: Bytes) -> Result<()> {
            self.0.lock().sent.push(message);
            Ok(())
        }
    }

    fn open() -> (Arc<MessageSocket>, Wire) {
        let wire = Wire::default();
        (MessageSocket::new(Box::new(wire.clone()), super::super::NO_ADDRESS), wire)
    }

    fn send(socket: &MessageSocket, contents: &[u8]) -> bool {
        let destination = socket.peer;
        let transmit =
            Transmit { destination, ecn: None, contents, segment_size: None, src_ip: None };
        socket.try_send(&transmit).is_ok()
    }

    fn receive(socket: &MessageSocket) -> Option<Vec<u8>> {
        let (mut buffer, mut meta) = ([0; 8], [RecvMeta::default()]);
        let mut cx = Context::from_waker(Waker::noop());
        let polled = socket.poll_recv(&mut cx, &mut [IoSliceMut::new(&mut buffer)], &mut meta);
        polled.is_ready().then(|| buffer[..meta[0].len].to_vec())
    }

    #[test]
    fn datagrams_share_a_message_and_come_apart_again() {
        let (socket, wire) = open();
        assert!(send(&socket, b"one") && send(&socket, b"other"));
        assert_eq!(receive(&socket), None);
        let sent = wire.0.lock().sent.clone();
        assert_eq!(sent, [Bytes::from_static(b"\0\x03one\0\x05other")]);

        wire.0.lock().arriving.extend(sent);
        let received = [(); 3].map(|()| receive(&socket));
        assert_eq!(received, [Some(b"one".to_vec()), Some(b"other".to_vec()), None]);
    }

    #[test]
    fn a_stalled_peer_holds_the_sender_back_and_nothing_is_lost() {
        let (socket, wire) = open();
        wire.0.lock().is_stalled = true;
        let mut taken = 0;
        while send(&socket, &[7; 8_000]) {
            taken += 1;
            assert!(taken <= 2 * QUEUED_MESSAGES && receive(&socket).is_none());
        }
        let mut poller = socket.clone().create_io_poller();
        let mut has_room =
            || poller.as_mut().poll_writable(&mut Context::from_waker(Waker::noop())).is_ready();
        assert!(!has_room());

        wire.0.lock().is_stalled = false;
        assert!(receive(&socket).is_none() && has_room());
        let sent = wire.0.lock().sent.clone();
        assert!(sent.iter().all(|it| it.len() <= MAX_MESSAGE));
        assert_eq!(sent.iter().map(Bytes::len).sum::<usize>(), taken * 8_002);
    }

    #[test]
    fn a_malformed_message_ends_the_socket() {
        let malformed: [&'static [u8]; 5] = [b"", b"\0", b"\0\0", b"\0\x03ab", b"\0\x09too large"];
        for message in malformed {
            let (socket, wire) = open();
            wire.0.lock().arriving.push_back(message.into());
            assert_eq!(receive(&socket), None);
            let cause = socket.ended().cause().now_or_never().expect("it has ended");
            assert!(cause.message().contains("malformed"), "{cause}");
            assert_eq!(Arc::strong_count(&wire.0), 1);
        }
    }
}
