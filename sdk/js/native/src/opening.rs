//! The requests that need a file system or UDP: opening a database, and wiping one.

use std::sync::Arc;
use std::time::Duration;

use foreshore::{Db, EdgeOptions, Error, Result};
use foreshore_bindings::javascript::{Connection, Reply, Request, Work};
use foreshore_bindings::requests::Arguments;
use futures::future::{FutureExt, TryFutureExt};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// None if the request is not one of these.
pub fn start(connection: &Arc<Connection>, request: &mut Request) -> Result<Option<Work>> {
    let (given, timeout) = (&mut request.arguments, request.timeout.unwrap_or(CONNECT_TIMEOUT));
    let opening = match request.method {
        "open" => {
            let defaults = EdgeOptions::new(given.text()?);
            Db::share(connection.read_edge_options(given, defaults)?).boxed()
        }
        "connect" => Db::connect_within(given.string()?, timeout).boxed(),
        "login" => {
            let (ticket, dir) = (given.string()?, given.string()?);
            let address = given.optional_string()?;
            async move { Db::login(&ticket, dir, address.as_deref()).await }.boxed()
        }
        "sign_in" => {
            let user = connection.read_sign_in(given)?;
            let user = user.ok_or_else(|| Error::invalid("signing in takes the cluster's URL"))?;
            Db::sign_in_within(user, timeout).boxed()
        }
        "wipe" => {
            let wiping = Db::wipe(given.string()?, given.switch()?);
            return Ok(Some(wiping.map_ok(|()| Reply::default()).boxed()));
        }
        _ => return Ok(None),
    };
    let connection = connection.clone();
    Ok(Some(Box::pin(async move {
        connection.attach(opening.await?);
        Ok(Reply::default())
    })))
}
