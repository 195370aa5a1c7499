//! The logins of tokens that were checked lately. An HTTP request and a forwarded one each bring
//! their token, and a signature costs more to check than most requests do to answer.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use foreshore_model::Role;
use foreshore_model::user::Jwt;

use super::Login;

const GENERATION_BYTES: usize = 4 << 20;

/// A hash of the token, and whether the login is an edge's.
type Key = ([u8; 32], bool);

/// When the newer generation is full, the older is dropped. A hit moves a login to the newer.
#[derive(Default)]
pub(super) struct LoginCache {
    newer: HashMap<Key, Arc<Login>>,
    older: HashMap<Key, Arc<Login>>,
    newer_bytes: usize,
}

fn key(token: &Jwt, role: Role) -> Key {
    (blake3::hash(token.as_str().as_bytes()).into(), role == Role::Edge)
}

impl LoginCache {
    pub fn get(&mut self, token: &Jwt, role: Role) -> Option<Arc<Login>> {
        let key = key(token, role);
        if let Some(login) = self.newer.get(&key) {
            return Some(login.clone());
        }
        let login = self.older.remove(&key)?;
        self.insert(token, login.clone());
        Some(login)
    }

    pub fn insert(&mut self, token: &Jwt, login: Arc<Login>) {
        // The token, its claims, the grant that they fill in, and the key.
        let bytes = 3 * token.as_str().len() + (1 << 10);
        if self.newer_bytes + bytes > GENERATION_BYTES {
            (self.older, self.newer_bytes) = (mem::take(&mut self.newer), 0);
        }
        self.newer_bytes += bytes;
        self.newer.insert(key(token, login.role()), login);
    }
}
