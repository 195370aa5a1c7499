//! Users, who sign in with a token from an identity provider in place of a ticket.

use std::time::Duration;

use foreshore_model::{Error, Result, Role};
use foreshore_net::{Client, ClusterUrl, Roaming, SignIn, SignOut, User};

use crate::Db;
use crate::db::{Backend, DEFAULT_TIMEOUT};

impl Db {
    /// Connects as a user. Nothing is written to disk, and the token is renewed on the open
    /// connection. It needs a tokio runtime. For an edge, give the [`SignIn`] to its options.
    ///
    /// ```no_run
    /// use foreshore::{Db, SignIn, TokenResult};
    ///
    /// # async fn access_token() -> TokenResult { Ok(String::new()) }
    /// # async fn example(url: &str) -> foreshore::Result<()> {
    /// let db = Db::sign_in(SignIn::new(url, access_token)).await?;
    /// let note = db.get("notes", "shopping", "").await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn sign_in(sign_in: SignIn) -> Result<Self> {
        Self::sign_in_within(sign_in, DEFAULT_TIMEOUT).await
    }

    /// As [`Db::sign_in`], with a timeout for connecting and for each request. The wait for the first
    /// token is not counted.
    pub async fn sign_in_within(sign_in: SignIn, timeout: Duration) -> Result<Self> {
        let user = User::new(&sign_in, Role::Client)?;
        user.wait_for_token().await?;
        let client = Client::roaming(&user, user.url().addresses.clone(), Roaming::ToLeader);
        client.connect(timeout).await?;
        Ok(Self::remote(client).with_timeout(timeout))
    }

    /// Calls the token callback now, and has the node go by the new token's claims. On an edge,
    /// [`Db::sync`] then waits until it holds what they give.
    pub async fn renew_token(&self) -> Result<()> {
        match self.backend() {
            Backend::Remote(remote) => {
                self.user_of(&remote.client)?;
                remote.client.renew_token(self.timeout).await
            }
            #[cfg(feature = "edge")]
            Backend::Embedded(edge) => edge.renew_token(self.timeout).await,
        }
    }

    /// Closes the handle and forgets the token. By default it also wipes an embedded edge.
    ///
    /// While writes are pending it fails as a failed condition, unless forced, and the edge goes on.
    /// The token stays valid until it expires, so end the session at the provider too.
    pub async fn sign_out(&self, how: SignOut) -> Result<()> {
        match self.backend() {
            Backend::Remote(remote) => self.user_of(&remote.client)?.sign_out(),
            #[cfg(feature = "edge")]
            Backend::Embedded(edge) => edge.sign_out(how).await?,
        }
        #[cfg(not(feature = "edge"))]
        let _ = how;
        self.close().await;
        Ok(())
    }

    /// Wipes the edge of whichever user `dir` belongs to. It needs no token, and the edge must not be
    /// running. Without `force`, it refuses as [`Db::sign_out`] does.
    #[cfg(feature = "edge")]
    pub async fn wipe(dir: impl AsRef<std::path::Path>, force: bool) -> Result<()> {
        foreshore_edge::Edge::wipe(dir.as_ref(), force).await
    }

    /// The cluster's URL, with which users sign in. It holds no secret. This takes an administrator,
    /// at a core.
    pub async fn cluster_url(&self) -> Result<String> {
        let addresses = self.cores().await?.into_iter().map(|core| core.address).collect();
        let remote = self.shared.remote.as_ref();
        let remote = remote.ok_or_else(|| Error::denied("only a core gives the cluster's URL"))?;
        let (urls, cluster) = (remote.client.node_urls(), remote.client.principal().cluster());
        ClusterUrl::new(addresses, urls, &cluster).map(|url| url.to_string())
    }

    fn user_of<'a>(&self, client: &'a Client) -> Result<&'a User> {
        #[cfg(feature = "edge")]
        if self.shared.standby.lock().is_some() {
            return Err(Error::invalid(
                "another process runs this edge, and only that one can renew its token or sign out",
            ));
        }
        client.user().ok_or_else(|| Error::invalid("no user has signed in on this handle"))
    }
}
