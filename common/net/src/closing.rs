//! Why a connection ended: saying it to the peer, and hearing it as an [`Error`].

use std::time::Duration;

use foreshore_model::{Error, msgpack};
use quinn::{Connection, ConnectionError, TransportErrorCode, VarInt};

use crate::congestion;
use crate::transport::IDLE;

/// The application's close codes. With the second, the reason is an [`Error`] in MessagePack.
const NO_ERROR: VarInt = VarInt::from_u32(0);
pub(crate) const WITH_ERROR: VarInt = VarInt::from_u32(1);

/// A reason has to fit in one packet.
const MAX_MESSAGE: usize = 800;

const BUSY: &str = "refused the connection: it is busy or stopping";

/// Closes a connection at once, so that whatever the peer is waiting for fails with `error`.
pub fn close_with(connection: &Connection, error: &Error) {
    end(connection, WITH_ERROR, &reason(error));
}

pub(crate) fn reason(error: &Error) -> Vec<u8> {
    let message = error.message();
    let mut short = Error::new(error.kind(), &message[..message.floor_char_boundary(MAX_MESSAGE)]);
    if let Some(wait) = error.retry_after() {
        short = short.with_retry_after(wait);
    }
    msgpack::to_vec(&short).unwrap_or_default()
}

pub(crate) fn close(connection: &Connection) {
    end(connection, NO_ERROR, b"");
}

fn end(connection: &Connection, code: VarInt, reason: &[u8]) {
    // Closing again would replace the reason that it first ended for.
    if connection.close_reason().is_none() {
        congestion::lift_window(connection);
        connection.close(code, reason);
    }
}

/// Closes a connection and waits for the packet that says so to leave, but not for an answer, so
/// that a process can exit at once without leaving its peer to time out.
pub(crate) async fn close_and_flush(connection: &Connection) {
    if connection.close_reason().is_some() {
        return;
    }
    let sent = || connection.stats().udp_tx.datagrams;
    let before = sent();
    close(connection);
    foreshore_runtime::task::yield_now().await;
    for _ in 0..20 {
        if sent() > before {
            return;
        }
        foreshore_runtime::time::sleep(Duration::from_millis(1)).await;
    }
}

/// The error that the peer gave to [`close_with`], if that is how the connection ended.
pub(crate) fn stated(cause: &ConnectionError) -> Option<Error> {
    match cause {
        ConnectionError::ApplicationClosed(close) if close.error_code == WITH_ERROR => {
            msgpack::from_slice(&close.reason).ok()
        }
        _ => None,
    }
}

pub(crate) fn timed_out() -> Error {
    explain(&ConnectionError::TimedOut)
}

pub(crate) fn explain(cause: &ConnectionError) -> Error {
    stated(cause).unwrap_or_else(|| {
        Error::unavailable(match cause {
            ConnectionError::TimedOut => {
                format!("the connection was lost: no answer for {} s", IDLE.as_secs())
            }
            ConnectionError::Reset => "the connection was lost: the peer restarted".into(),
            ConnectionError::ApplicationClosed(_) => "the peer closed the connection".into(),
            ConnectionError::LocallyClosed => "the connection was closed".into(),
            other => format!("the connection was lost: {other}"),
        })
    })
}

/// Like [`explain`], for a connection to `peer` that never got as far as a greeting.
pub(crate) fn explain_handshake(cause: &ConnectionError, peer: impl std::fmt::Display) -> Error {
    match cause {
        ConnectionError::TransportError(ours) => match Alert::of(ours.code) {
            Some(Alert::UnknownAuthority) => Error::denied(format!(
                "{peer} is untrusted: its certificate is from another cluster"
            )),
            Some(Alert::Expired) => Error::denied(format!(
                "{peer} is untrusted: its certificate has expired, or this machine's clock is ahead"
            )),
            Some(Alert::Other) => Error::denied(format!("{peer} is untrusted: {}", ours.reason)),
            Some(Alert::Protocol) => not_foreshore(peer),
            None => explain(cause).context(peer),
        },
        ConnectionError::ConnectionClosed(theirs) => match Alert::of(theirs.error_code) {
            Some(Alert::UnknownAuthority) => Error::denied(format!(
                "{peer} refused our certificate: it is from another cluster; enrol with a ticket \
                 from this one"
            )),
            Some(Alert::Expired) => Error::denied(format!(
                "{peer} refused our certificate: it has expired, or that machine's clock is ahead"
            )),
            Some(Alert::Other) => {
                Error::denied(format!("{peer} refused our certificate: {theirs}"))
            }
            Some(Alert::Protocol) => not_foreshore(peer),
            None if theirs.error_code == TransportErrorCode::CONNECTION_REFUSED => busy(peer),
            None => explain(cause).context(peer),
        },
        _ => stated(cause).unwrap_or_else(|| explain(cause).context(peer)),
    }
}

/// For a node that refused a connection's first packet, which leaves it no way to say more.
pub(crate) fn busy(peer: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("{peer} {BUSY}"))
}

pub(crate) fn is_busy(error: &Error) -> bool {
    error.message().ends_with(BUSY)
}

fn not_foreshore(peer: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{peer} speaks QUIC but not Foreshore's protocol; check the address"))
}

/// The TLS alerts that call for different advice.
enum Alert {
    UnknownAuthority,
    Expired,
    Protocol,
    Other,
}

impl Alert {
    fn of(code: TransportErrorCode) -> Option<Self> {
        use rustls::AlertDescription as Tls;
        // QUIC carries a TLS alert as its number plus 0x100.
        let alert = u8::try_from(u64::from(code).checked_sub(0x100)?).ok()?;
        Some(match Tls::from(alert) {
            Tls::UnknownCA => Self::UnknownAuthority,
            Tls::CertificateExpired => Self::Expired,
            Tls::NoApplicationProtocol => Self::Protocol,
            _ => Self::Other,
        })
    }
}
