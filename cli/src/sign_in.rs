//! The flags with which a command or an edge signs in as a user.
//!
//! No flag takes the token itself, since other users of the machine can read a command line.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use clap::Args;
use foreshore::limits::Limit;
use foreshore::{Error, Result, SignIn, TokenResult};

use crate::input;

const URL_VARIABLE: &str = "FORESHORE_URL";
const TOKEN_VARIABLE: &str = "FORESHORE_TOKEN";
const TOKEN_FILE: Limit = Limit { what: "token file", unit: "bytes", max: 64 << 10 };

// The variables are read here and not by clap, since a flag must win over FORESHORE_NODE, and a
// variable must not.
#[derive(Args)]
pub struct SignInFlags {
    /// Sign in as a user, at the cluster that `cluster url` printed [env: FORESHORE_URL]
    #[arg(long = "url", global = true, value_name = "URL")]
    cluster_url: Option<String>,
    /// A file with the user's JWT, read again for each renewal [default: the JWT in FORESHORE_TOKEN]
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// A shell command that prints the user's JWT, run again for each renewal
    #[arg(long, global = true, value_name = "COMMAND", conflicts_with = "token_file")]
    token_command: Option<String>,
}

impl SignInFlags {
    /// None unless a flag asks to sign in, or the variables do and there is no `other_identity`.
    pub fn get(&self, other_identity: bool) -> Result<Option<SignIn>> {
        let variable = |name| std::env::var(name).ok().filter(|text| !text.is_empty());
        let url = self.cluster_url.clone().or_else(|| variable(URL_VARIABLE));
        let token = variable(TOKEN_VARIABLE);
        let has_flag =
            self.cluster_url.is_some() || self.token_file.is_some() || self.token_command.is_some();
        if !has_flag && (other_identity || token.is_none()) {
            return Ok(None);
        }
        let url = url.ok_or_else(|| {
            Error::invalid(format!(
                "signing in takes the cluster's URL: pass --url or set {URL_VARIABLE}; an \
                 administrator gets it from `foreshore cluster url`"
            ))
        })?;
        Ok(Some(match (self.token_command.clone(), self.token_file.clone(), token) {
            (Some(command), _, _) => SignIn::blocking(url, move || run(&command)),
            (_, Some(file), _) => {
                SignIn::blocking(url, move || Ok(input::read_lines(&file, TOKEN_FILE)?))
            }
            (_, _, Some(token)) => SignIn::with_token(url, token),
            (None, None, None) => {
                return Err(Error::invalid(format!(
                    "signing in takes a token: pass --token-file or --token-command, or set \
                     {TOKEN_VARIABLE}"
                )));
            }
        }))
    }
}

/// An error quotes neither the command nor its output, since either may hold a secret.
fn run(command: &str) -> TokenResult {
    let mut shell = Command::new("sh");
    let output =
        shell.args(["-c", command]).stdin(Stdio::null()).stderr(Stdio::inherit()).output()?;
    if !output.status.success() {
        return Err(format!("--token-command ended with {}", output.status).into());
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
