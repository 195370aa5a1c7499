//! An identity provider for tests. It signs tokens, and serves its discovery document and its keys on
//! loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use foreshore::Grant;
use foreshore::user::NewIssuer;
use ring::rand::SystemRandom;
use ring::rsa::PublicKeyComponents;
use ring::signature::{
    ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RSA_PKCS1_SHA256,
    RsaKeyPair,
};
use serde_json::{Value, json};

pub const AUDIENCE: &str = "tests";

/// In PKCS #8, since ring cannot make one. It protects nothing.
const RSA_KEY: &[u8] = include_bytes!("issuer_rsa.der");

#[derive(Clone, Copy, Debug)]
pub enum Algorithm {
    Rs256,
    Es256,
    EdDsa,
}

/// It stops serving when dropped.
pub struct TestIssuer {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The last one signs.
    keys: Vec<Key>,
    fetches: usize,
    is_down: bool,
}

struct Key {
    id: String,
    pair: Pair,
}

enum Pair {
    Rs256(RsaKeyPair),
    Es256(EcdsaKeyPair),
    EdDsa(Ed25519KeyPair),
}

fn base64(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

impl Key {
    fn new(algorithm: Algorithm) -> Self {
        let (random, p256) = (SystemRandom::new(), &ECDSA_P256_SHA256_FIXED_SIGNING);
        let pair = match algorithm {
            Algorithm::Rs256 => Pair::Rs256(RsaKeyPair::from_pkcs8(RSA_KEY).unwrap()),
            Algorithm::Es256 => {
                let der = EcdsaKeyPair::generate_pkcs8(p256, &random).unwrap();
                Pair::Es256(EcdsaKeyPair::from_pkcs8(p256, der.as_ref(), &random).unwrap())
            }
            Algorithm::EdDsa => {
                let seed: [u8; 32] = rand::random();
                Pair::EdDsa(Ed25519KeyPair::from_seed_unchecked(&seed).unwrap())
            }
        };
        Self { id: format!("{:016x}", rand::random::<u64>()), pair }
    }

    fn jwk(&self) -> Value {
        match &self.pair {
            Pair::Rs256(pair) => {
                let PublicKeyComponents { n, e } =
                    PublicKeyComponents::<Vec<u8>>::from(pair.public());
                json!({"kid": self.id, "kty": "RSA", "n": base64(n), "e": base64(e)})
            }
            Pair::Es256(pair) => {
                let (x, y) = pair.public_key().as_ref()[1..].split_at(32);
                json!({"kid": self.id, "kty": "EC", "crv": "P-256", "x": base64(x), "y": base64(y)})
            }
            Pair::EdDsa(pair) => {
                json!({"kid": self.id, "kty": "OKP", "crv": "Ed25519", "x": base64(pair.public_key())})
            }
        }
    }

    fn sign(&self, claims: &Value) -> String {
        let algorithm = match self.pair {
            Pair::Rs256(_) => "RS256",
            Pair::Es256(_) => "ES256",
            Pair::EdDsa(_) => "EdDSA",
        };
        let header = json!({"alg": algorithm, "kid": self.id, "typ": "JWT"});
        let signed = format!("{}.{}", base64(header.to_string()), base64(claims.to_string()));
        let (message, random) = (signed.as_bytes(), SystemRandom::new());
        let signature = match &self.pair {
            Pair::Rs256(pair) => {
                let mut signature = vec![0; pair.public().modulus_len()];
                pair.sign(&RSA_PKCS1_SHA256, &random, message, &mut signature).unwrap();
                base64(signature)
            }
            Pair::Es256(pair) => base64(pair.sign(&random, message).unwrap()),
            Pair::EdDsa(pair) => base64(pair.sign(message)),
        };
        format!("{signed}.{signature}")
    }
}

impl State {
    fn jwks(&self) -> Value {
        json!({"keys": Vec::from_iter(self.keys.iter().map(Key::jwk))})
    }
}

impl TestIssuer {
    /// With one key, for ES256. It serves on a thread of its own, so a test may block.
    pub async fn start() -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a free port");
        let issuer = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        issuer.rotate(Algorithm::Es256);
        let (state, url) = (Arc::downgrade(&issuer.state), issuer.url());
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let Some(state) = state.upgrade() else { return };
                answer(&stream, &url, &state).ok();
            }
        });
        issuer
    }

    /// The `iss` of its tokens.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// For `Db::add_issuer`, with the keys found by discovery.
    pub fn new_issuer(&self, name: &str, template: Grant) -> NewIssuer {
        NewIssuer::new(name, self.url(), AUDIENCE, template)
    }

    pub fn jwks(&self) -> String {
        self.state().jwks().to_string()
    }

    /// A token that is good for a day.
    pub fn token(&self, subject: &str) -> String {
        self.token_with(json!({"sub": subject}))
    }

    pub fn token_for(&self, subject: &str, life: Duration) -> String {
        self.token_with(json!({"sub": subject, "exp": seconds_after(life)}))
    }

    /// `claims` are added to a good `iss`, `aud` and `exp`, or replace them.
    pub fn token_with(&self, claims: Value) -> String {
        let expiry = seconds_after(Duration::from_hours(24));
        let mut all = json!({"iss": self.url(), "aud": AUDIENCE, "exp": expiry});
        all.as_object_mut().unwrap().extend(claims.as_object().expect("an object").clone());
        self.state().keys.last().expect("it has a key").sign(&all)
    }

    /// Publishes a new key beside the others, and signs with it from now on.
    pub fn rotate(&self, algorithm: Algorithm) {
        self.state().keys.push(Key::new(algorithm));
    }

    /// Puts a new key in the place of the one that it signs with, under the same id.
    pub fn replace_key(&self, algorithm: Algorithm) {
        self.state().keys.last_mut().expect("it has a key").pair = Key::new(algorithm).pair;
    }

    /// Publishes only the key that it signs with.
    pub fn withdraw_old_keys(&self) {
        let mut state = self.state();
        let old = state.keys.len() - 1;
        state.keys.drain(..old);
    }

    /// How often its keys have been served.
    pub fn fetches(&self) -> usize {
        self.state().fetches
    }

    /// While it is down it answers every request with 503.
    pub fn set_down(&self, is_down: bool) {
        self.state().is_down = is_down;
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl Drop for TestIssuer {
    fn drop(&mut self) {
        // Wakes the thread, which then finds the state gone.
        self.state = Arc::default();
        TcpStream::connect(self.address).ok();
    }
}

fn seconds_after(life: Duration) -> f64 {
    (SystemTime::UNIX_EPOCH.elapsed().unwrap() + life).as_secs_f64()
}

fn answer(mut stream: &TcpStream, url: &str, state: &Mutex<State>) -> std::io::Result<()> {
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let mut state = state.lock().unwrap();
    let (status, body) = match head.first().and_then(|line| line.split(' ').nth(1)) {
        _ if state.is_down => ("503 Service Unavailable", json!({})),
        Some("/.well-known/openid-configuration") => {
            ("200 OK", json!({"issuer": url, "jwks_uri": format!("{url}/jwks")}))
        }
        Some("/jwks") => {
            state.fetches += 1;
            ("200 OK", state.jwks())
        }
        _ => ("404 Not Found", json!({})),
    };
    let body = body.to_string();
    let headers = format!("content-length: {}\r\nconnection: close", body.len());
    stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").as_bytes())
}
