//! Every command, with one module for each group of them.

mod aggregate;
mod auth;
#[cfg(feature = "core")]
mod backup;
mod batch;
mod call;
mod cluster;
mod compact;
#[cfg(feature = "core")]
mod core;
mod delayed;
#[cfg(feature = "core")]
mod dev;
mod edge;
mod events;
mod grant;
mod index;
mod live;
mod lost;
mod member;
mod member_list;
mod namespace;
mod node;
mod outbox;
mod plugin;
mod read;
#[cfg(feature = "core")]
mod recover;
#[cfg(feature = "core")]
mod restore;
mod search;
mod sink;
mod status;
mod verify;
mod watch;
mod write;

use clap::Subcommand;
use clap_complete::Shell;
use foreshore::{Result, Scope};

use crate::session::Session;
use crate::{bench, output, transfer};

#[derive(Subcommand)]
pub enum Command {
    /// Run a throw-away core and edge to try things on
    #[cfg(feature = "core")]
    Dev,
    /// Run a core, which holds the authoritative copy
    #[cfg(feature = "core")]
    Core(Box<core::CoreArgs>),
    /// Run an edge, which keeps a live copy and works offline
    Edge(Box<edge::EdgeArgs>),
    /// Show how a node is doing
    Status,
    /// Wait until an edge has sent its outbox and caught up; exit 1 if it holds a rejected write
    Sync,
    /// Compare an edge with the core; exit 1 if they differ
    Verify {
        /// Copy again the ranges that differ
        #[arg(long)]
        repair: bool,
    },
    /// Show what an edge has queued, and deal with what the core refused
    #[command(subcommand)]
    Outbox(outbox::Command),
    /// Replace the scopes that a running edge follows
    Follow {
        /// NS, NS/ID-PREFIX, or '*' for all that it may read
        #[arg(required_unless_present = "follow_where", value_name = "SCOPE")]
        scopes: Vec<Scope>,
        /// Also the items of this scope that match this filter; repeatable
        #[arg(long, num_args = 2, value_names = ["SCOPE", "FILTER"])]
        follow_where: Vec<String>,
    },
    /// Print a ticket with which a client, edge, core or administrator can join
    Invite(member::InviteArgs),
    /// Add a member that uses the HTTP API or the console, and print its bearer token
    Token(member::TokenArgs),
    /// Redeem a ticket, making the --node folder a profile
    Login(member::LoginArgs),
    /// Wipe the edge of a user who has signed in, unless it has writes that the core lacks
    SignOut(edge::SignOutArgs),
    /// List members, change their grants, or revoke them
    #[command(subcommand)]
    Member(member::Command),
    /// Set, list and remove named grants that many members share
    #[command(subcommand)]
    Grant(grant::Command),
    /// Let users sign in with an identity provider's tokens, or shut one out
    #[command(subcommand)]
    Auth(auth::Command),
    /// Show the cores, change which of them vote, or change the leader
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Make a stopped core the only voter, when the others are gone for good
    #[cfg(feature = "core")]
    Recover {
        /// The surviving core's folder
        #[arg(long, value_name = "DIR")]
        data: std::path::PathBuf,
    },
    /// Take, list, check and prune backups
    #[cfg(feature = "core")]
    #[command(subcommand)]
    Backup(backup::Command),
    /// Make a core's folder from backups
    #[cfg(feature = "core")]
    Restore(restore::RestoreArgs),
    /// Bring back the writes that an edge saved when the core lost history
    #[command(subcommand)]
    Lost(lost::Command),
    /// Create, list, alter and drop namespaces
    #[command(subcommand)]
    Ns(namespace::Command),
    /// Set an item
    Put(write::PutArgs),
    /// Change some fields of an item, or add to its numbers
    Patch(write::PatchArgs),
    /// Print an item's value
    Get(read::GetArgs),
    /// Delete an item, a range of keys or a record
    Delete(write::DeleteArgs),
    /// Apply the puts, patches and deletes in a JSON Lines file, all or none
    Batch(batch::BatchArgs),
    /// List the items of a scope
    Scan(read::ScanArgs),
    /// Compute counts, sums or other statistics of a scope, in total or by group
    Aggregate(aggregate::AggregateArgs),
    /// Append events to a series, and read them by time
    #[command(subcommand)]
    Events(events::Command),
    /// List and cancel the writes and calls that were given a --delay
    #[command(subcommand)]
    Delayed(delayed::Command),
    /// Send a scope's changes to an HTTP endpoint
    #[command(subcommand)]
    Sink(sink::Command),
    /// Find items by keyword, by the nearness of their vectors, or by both
    Search(search::SearchArgs),
    /// Create, list, wait for and drop indexes of vectors, of text and of fields
    #[command(subcommand)]
    Index(index::Command),
    /// Print the changes to a scope as they happen
    Watch(watch::WatchArgs),
    /// Show who wrote what, as far back as the node's log reaches
    Log(watch::LogArgs),
    /// Load CSV, TSV, JSON Lines or a JSON array into a namespace
    Import(transfer::ImportArgs),
    /// Write out the items of a scope
    Export(transfer::ExportArgs),
    /// Run a namespace's policy, and free its expired and deleted data, now
    Compact(compact::CompactArgs),
    /// Write, test, deploy and manage plugins
    #[command(subcommand)]
    Plugin(plugin::Command),
    /// Run a plugin's function as one transaction, and print its result
    Call(call::CallArgs),
    /// Measure a node with the YCSB workloads A to F, on data of its own
    Bench(bench::BenchArgs),
    /// Print a script that completes commands in a shell
    Completions { shell: Shell },
}

impl Command {
    /// Whether this runs a node, rather than talking to one.
    pub fn runs_node(&self) -> bool {
        match self {
            #[cfg(feature = "core")]
            Self::Dev | Self::Core(_) => true,
            command => matches!(command, Self::Edge(_)),
        }
    }

    /// `grammar` builds the whole command line, which `completions` describes.
    pub async fn run(self, session: &Session, grammar: fn() -> clap::Command) -> Result<()> {
        match self {
            #[cfg(feature = "core")]
            Self::Dev => dev::run(session).await,
            #[cfg(feature = "core")]
            Self::Core(args) => core::run(*args).await,
            Self::Edge(args) => edge::run(*args).await,
            Self::Status => status::status(session).await,
            Self::Sync => status::sync(session).await,
            Self::Verify { repair } => verify::run(session, repair).await,
            Self::Outbox(command) => outbox::run(session, command).await,
            Self::Follow { scopes, follow_where } => {
                status::follow(session, scopes.into(), &follow_where).await
            }
            Self::Invite(args) => member::invite(session, args).await,
            Self::Token(args) => member::token(session, args).await,
            Self::Login(args) => member::login(session, args).await,
            Self::SignOut(args) => edge::sign_out(session, args).await,
            Self::Member(command) => member::run(session, command).await,
            Self::Grant(command) => grant::run(session, command).await,
            Self::Auth(command) => auth::run(session, command).await,
            Self::Cluster(command) => cluster::run(session, command).await,
            #[cfg(feature = "core")]
            Self::Recover { data } => recover::run(session, &data),
            #[cfg(feature = "core")]
            Self::Backup(command) => backup::run(session, command).await,
            #[cfg(feature = "core")]
            Self::Restore(args) => restore::run(session, args).await,
            Self::Lost(command) => lost::run(session, command).await,
            Self::Ns(command) => namespace::run(session, command).await,
            Self::Put(args) => write::put(session, args).await,
            Self::Patch(args) => write::patch(session, args).await,
            Self::Get(args) => read::get(session, args).await,
            Self::Delete(args) => write::delete(session, args).await,
            Self::Batch(args) => batch::run(session, args).await,
            Self::Scan(args) => read::scan(session, args).await,
            Self::Aggregate(args) => aggregate::run(session, args).await,
            Self::Events(command) => events::run(session, command).await,
            Self::Delayed(command) => delayed::run(session, command).await,
            Self::Sink(command) => sink::run(session, command).await,
            Self::Search(args) => search::run(session, args).await,
            Self::Index(command) => index::run(session, command).await,
            Self::Watch(args) => watch::watch(session, args).await,
            Self::Log(args) => watch::log(session, args).await,
            Self::Import(args) => {
                transfer::import(&session.connect().await?, args, session.json).await
            }
            Self::Export(args) => {
                transfer::export(&session.connect().await?, args, session.json).await
            }
            Self::Compact(args) => compact::run(session, args).await,
            Self::Plugin(command) => plugin::run(session, command).await,
            Self::Call(args) => call::run(session, args).await,
            Self::Bench(args) => bench::run(session, args).await,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut grammar(), "foreshore", &mut script);
                output::write(&script)
            }
        }
    }
}
