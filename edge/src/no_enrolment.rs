//! Takes the place of enrolment in a browser, whose edge is always a user's. So nothing that makes keys
//! or certificates is downloaded.

use foreshore_model::{Error, Result};
use foreshore_net::Profile;

use crate::options::EdgeOptions;

pub(crate) fn check_can_start(options: &EdgeOptions) -> Result<()> {
    crate::user::check_can_start(options, options.sign_in.as_ref().ok_or_else(needs_a_user)?)
}

pub(crate) async fn enrolled_profile(_: &EdgeOptions) -> Result<Profile> {
    Err(needs_a_user())
}

fn needs_a_user() -> Error {
    Error::invalid("an edge in a browser needs a user's token, and cannot join with a ticket")
}
