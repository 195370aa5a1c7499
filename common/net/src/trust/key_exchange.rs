//! The key exchange: X25519MLKEM768, which stays secret unless both of its halves are broken.
//!
//! rustls has it only with aws-lc, a large C library. With ring alone it settles on P-384, which a
//! quantum computer would break, and whose arithmetic takes most of a handshake's time. So this joins
//! ring's X25519 to libcrux's ML-KEM. In each share, and in the secret, ML-KEM's part comes first.

use std::sync::Arc;

use libcrux_ml_kem::mlkem768::{self, MlKem768Ciphertext, MlKem768KeyPair, MlKem768PublicKey};
use ring::rand::SystemRandom;
use rustls::CipherSuite::TLS13_CHACHA20_POLY1305_SHA256;
use rustls::client::{KeyShareSelection, KeyShareSelector};
use rustls::crypto::ring::kx_group::X25519;
use rustls::crypto::{
    ActiveKeyExchange, CompletedKeyExchange, CryptoProvider, SharedSecret, SupportedKxGroup,
};
use rustls::{Error, NamedGroup, PeerMisbehaved, ProtocolVersion, SupportedCipherSuite};

const X25519_SHARE_BYTES: usize = 32;
const INVALID_SHARE: Error = Error::PeerMisbehaved(PeerMisbehaved::InvalidKeyShare);

/// ring's algorithms, with the post-quantum key exchange ahead of its own.
pub fn crypto_provider() -> Arc<CryptoProvider> {
    provider_with(&X25519MlKem768)
}

/// The same for a client, so that a program that never listens does not link ML-KEM's encapsulation.
pub(super) fn client_provider() -> Arc<CryptoProvider> {
    provider_with(&ClientSide)
}

fn provider_with(first_choice: &'static dyn SupportedKxGroup) -> Arc<CryptoProvider> {
    let mut provider = classical_provider();
    provider.kx_groups.insert(0, first_choice);
    if cfg!(target_arch = "wasm32") {
        // WebAssembly has no instructions for AES. A node takes the client's first choice.
        let suites = &mut provider.cipher_suites;
        let chacha = |it: &SupportedCipherSuite| it.suite() == TLS13_CHACHA20_POLY1305_SHA256;
        let rank = suites.iter().position(chacha).unwrap_or(0);
        suites.swap(0, rank);
    }
    Arc::new(provider)
}

#[allow(deprecated, reason = "it lacks a post-quantum key exchange, which this file adds")]
pub(crate) fn classical_provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Has a client make a share for its first choice alone. By default it would also make one on P-384, at
/// each attempt to connect. A node that wants that one asks for it, which takes a round trip.
#[derive(Debug)]
pub(crate) struct FirstChoice;

impl KeyShareSelector for FirstChoice {
    fn select_key_shares(
        &self,
        _: Option<usize>,
        _: &[&'static dyn SupportedKxGroup],
    ) -> KeyShareSelection {
        KeyShareSelection::new().with(0)
    }
}

#[derive(Debug)]
struct ClientSide;

impl SupportedKxGroup for ClientSide {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let (ml_kem, x25519) = (mlkem768::generate_key_pair(random()?), X25519.start()?);
        let share = [ml_kem.pk(), x25519.pub_key()].concat();
        Ok(Box::new(Started { ml_kem, x25519, share }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::X25519MLKEM768
    }

    fn usable_for_version(&self, version: ProtocolVersion) -> bool {
        version == ProtocolVersion::TLSv1_3
    }
}

#[derive(Debug)]
struct X25519MlKem768;

impl SupportedKxGroup for X25519MlKem768 {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        ClientSide.start()
    }

    /// The server's side.
    fn start_and_complete(&self, client_share: &[u8]) -> Result<CompletedKeyExchange, Error> {
        let (key, point) = split::<MlKem768PublicKey>(client_share)?;
        if !mlkem768::validate_public_key(&key) {
            return Err(INVALID_SHARE);
        }
        let x25519 = X25519.start_and_complete(point)?;
        let (ciphertext, secret) = mlkem768::encapsulate(&key, random()?);
        Ok(CompletedKeyExchange {
            group: self.name(),
            pub_key: [ciphertext.as_slice(), &x25519.pub_key[..]].concat(),
            secret: [&secret, x25519.secret.secret_bytes()].concat().into(),
        })
    }

    fn name(&self) -> NamedGroup {
        ClientSide.name()
    }

    fn usable_for_version(&self, version: ProtocolVersion) -> bool {
        ClientSide.usable_for_version(version)
    }
}

struct Started {
    ml_kem: MlKem768KeyPair,
    x25519: Box<dyn ActiveKeyExchange>,
    share: Vec<u8>,
}

impl ActiveKeyExchange for Started {
    fn complete(self: Box<Self>, server_share: &[u8]) -> Result<SharedSecret, Error> {
        let (ciphertext, point) = split::<MlKem768Ciphertext>(server_share)?;
        let secret = mlkem768::decapsulate(self.ml_kem.private_key(), &ciphertext);
        Ok([&secret, self.x25519.complete(point)?.secret_bytes()].concat().into())
    }

    fn pub_key(&self) -> &[u8] {
        &self.share
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::X25519MLKEM768
    }
}

/// ML-KEM's part of a share, and X25519's.
fn split<'a, T: TryFrom<&'a [u8]>>(share: &'a [u8]) -> Result<(T, &'a [u8]), Error> {
    let (ml_kem, x25519) = share.split_last_chunk::<X25519_SHARE_BYTES>().ok_or(INVALID_SHARE)?;
    Ok((ml_kem.try_into().map_err(|_| INVALID_SHARE)?, x25519))
}

fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    let filled = ring::rand::SecureRandom::fill(&SystemRandom::new(), &mut bytes);
    filled.map(|()| bytes).map_err(|_| Error::FailedToGetRandomBytes)
}

#[cfg(test)]
mod tests {
    use rustls::pki_types::PrivateKeyDer;
    use rustls::{ClientConfig, ClientConnection, Connection, RootCertStore};
    use rustls::{ServerConfig, ServerConnection};

    use super::*;

    fn negotiated(client: Arc<CryptoProvider>, server: Arc<CryptoProvider>) -> NamedGroup {
        let node = rcgen::generate_simple_self_signed(["node".into()]).unwrap();
        let key = PrivateKeyDer::try_from(node.signing_key.serialize_der()).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(node.cert.der().clone()).unwrap();
        let mut client = ClientConfig::builder_with_provider(client)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        client.kx_selector = &FirstChoice;
        let server = ServerConfig::builder_with_provider(server)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![node.cert.der().clone()], key)
            .unwrap();
        let mut sides: [Connection; 2] = [
            ClientConnection::new(client.into(), "node".try_into().unwrap()).unwrap().into(),
            ServerConnection::new(server.into()).unwrap().into(),
        ];
        while sides.iter().any(|side| side.is_handshaking()) {
            let mut flight = Vec::new();
            while sides[0].write_tls(&mut flight).unwrap() > 0 {}
            assert_eq!(sides[1].read_tls(&mut &flight[..]).unwrap(), flight.len());
            sides[1].process_new_packets().unwrap();
            sides.reverse();
        }
        sides[0].negotiated_key_exchange_group().unwrap().name()
    }

    #[test]
    fn the_exchange_is_post_quantum_if_both_sides_have_it() {
        let (ours, classical) = (crypto_provider, || Arc::new(classical_provider()));
        assert_eq!(negotiated(ours(), ours()), NamedGroup::X25519MLKEM768);
        assert_eq!(negotiated(client_provider(), ours()), NamedGroup::X25519MLKEM768);
        let before = negotiated(classical(), classical());
        assert_eq!(negotiated(ours(), classical()), before);
        assert_eq!(negotiated(classical(), ours()), before);
    }

    #[test]
    fn the_secret_is_ml_kems_and_then_x25519s() {
        let (ml_kem, x25519) = (mlkem768::generate_key_pair([7; 64]), X25519.start().unwrap());
        let share = [ml_kem.pk(), x25519.pub_key()].concat();
        let server = X25519MlKem768.start_and_complete(&share).unwrap();
        let (ciphertext, point) = server.pub_key.split_at(1_088);
        let first = mlkem768::decapsulate(ml_kem.private_key(), &ciphertext.try_into().unwrap());
        let second = x25519.complete(point).unwrap();
        assert_eq!(server.secret.secret_bytes(), [&first, second.secret_bytes()].concat());
    }

    #[test]
    fn a_malformed_share_is_refused() {
        let good = X25519MlKem768.start().unwrap().pub_key().to_vec();
        let (key, point) = good.split_at(1_184);
        let (out_of_range, low_order) =
            ([&[0xff; 1_184], point].concat(), [key, &[0; 32]].concat());
        for share in [&[][..], &good[1..], &out_of_range, &low_order] {
            assert!(X25519MlKem768.start_and_complete(share).is_err());
        }
        assert!(X25519MlKem768.start().unwrap().complete(&good).is_err());
    }
}
