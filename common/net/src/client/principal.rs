//! Who a client connects as.

use crate::trust::Profile;
use crate::user::User;

/// A member shows its certificate, and a user a token.
#[derive(Clone, Debug)]
pub enum Principal {
    Member(Profile),
    User(User),
}

impl Principal {
    /// Where the cluster was said to be.
    pub fn addresses(&self) -> &[String] {
        match self {
            Self::Member(profile) => profile.addresses(),
            Self::User(user) => &user.url().addresses,
        }
    }

    /// The fingerprint of the cluster's authority, in hex.
    pub fn cluster(&self) -> String {
        match self {
            Self::Member(profile) => profile.cluster().into(),
            Self::User(user) => user.url().authority(),
        }
    }

    pub(super) fn client_config(&self) -> quinn::ClientConfig {
        match self {
            Self::Member(profile) => profile.client_config(),
            Self::User(user) => user.client_config(),
        }
    }
}

impl From<&Profile> for Principal {
    fn from(profile: &Profile) -> Self {
        Self::Member(profile.clone())
    }
}

impl From<&User> for Principal {
    fn from(user: &User) -> Self {
        Self::User(user.clone())
    }
}
