//! Who may ask for what.
//!
//! Each row has one place for each holder, first at a core and then at a relay:
//!
//! | | Role | Reads | Writes | Calls |
//! | --- | --- | --- | --- | --- |
//! | `o` | the node's own folder | its grant | its grant | its grant |
//! | `c` | another core | all | all | all |
//! | `a` | admin | all | all | all |
//! | `e` | edge | ours | ours | ours |
//! | `u` | client | all | all | all |
//! | `b` | client | ours | ours | ours |
//! | `r` | client | ours | | |
//! | `w` | client | | ours | |
//! | `f` | client | | | ours |
//! | `n` | client | | | |
//! | `x` | client, revoked | | | |
//!
//! The holder's letter means that it succeeds. `-` is denied, `.` is invalid, `?` is not found and
//! `~` is unavailable.
//! A relay's own grant covers what is ours and what is near, and nothing far.
//!
//! The users `E`, `B` and `X` send every request too. Each has the role and the grant of the member
//! with its letter, and fares as that member does, except as [`Row::of_users`] says.

use foreshore::admin::Admin;
use foreshore::cluster::ClusterChange::{AcceptClock, Promote, Remove, TransferLeader};
use foreshore::plugin::PluginRequest::{Compact, DryRun, Logs, Usage};
use foreshore::{Mode, Start};
use foreshore_protocol::Request;
use foreshore_protocol::Topic::{Backup, Raft};
use futures::future::LocalBoxFuture;

use super::attempts::{Attempt, Cell};
use super::stage::Region::{Far, Near, Ours};
use super::stage::{HOLDERS, USERS};

pub struct Row {
    pub at_a_core: &'static str,
    pub at_a_relay: &'static str,
    pub label: &'static str,
    pub attempt: for<'a> fn(&'a Cell<'a>) -> LocalBoxFuture<'a, Attempt>,
}

impl Row {
    /// Each user and its mark, given the members' marks. A user has no certificate and serves nobody,
    /// and only a user has a token to renew.
    pub fn of_users(&self, marks: &str) -> Vec<(char, char)> {
        let is_for_members = ["renew (", "introduce", "refresh_keys", "as_the_admin"]
            .iter()
            .any(|part| self.label.contains(part));
        let with_mark = |user: char| {
            let member = user.to_ascii_lowercase();
            let mark = marks.chars().nth(HOLDERS.find(member).unwrap()).unwrap();
            let is_renewal = self.label == "renew_token ()" && user != 'X';
            match mark {
                _ if is_for_members => (user, '-'),
                _ if is_renewal || mark == member => (user, user),
                _ => (user, mark),
            }
        };
        USERS.chars().map(with_mark).collect()
    }
}

/// The patterns also make up a `match`, so a kind that has no row does not compile.
macro_rules! table {
    ($name:ident: $subject:ty = $of:expr; $(
        $kind:pat => { $($core:literal $relay:literal $attempt:ident($($argument:expr),*))+ }
    )+) => {
        pub const $name: &[Row] = &[$($(Row {
            at_a_core: $core,
            at_a_relay: $relay,
            label: stringify!($attempt($($argument),*)),
            attempt: |cell| Box::pin(async move {
                let attempt = cell.$attempt($($argument),*).await;
                assert!(matches!($of(&attempt.request), $kind), "the row is under another kind");
                attempt
            }),
        }),+),+];

        const _: fn(&$subject) = |subject| match subject { $($kind => ()),+ };
    };
}

fn change_in(request: &Request) -> &Admin {
    let Request::Admin { change, .. } = request else { panic!("it is no change of the catalog") };
    change
}

table! { CHANGES: Admin = change_in;
    //                                  at a core     at a relay
    Admin::CreateNamespace(_)       => { "oca--------" "-----------" create_namespace() }
    Admin::AlterNamespace { .. }    => { "oca--------" "-----------" alter_namespace() }
    Admin::DropNamespace { .. }     => { "oca--------" "-----------" drop_namespace() }
    Admin::CreateVectorIndex { .. } => { "oca--------" "-----------" create_index() }
    Admin::CreateFieldIndex { .. }  => { "oca--------" "-----------" create_field_index() }
    Admin::CreateTextIndex { .. }   => { "oca--------" "-----------" create_text_index() }
    Admin::DropIndex { .. }         => { "oca--------" "-----------" drop_index() }
    Admin::AddBearer { .. }         => { "oca--------" "-----------" add_bearer() }
    Admin::ReplaceBearer { .. }     => { "oca--------" "-----------" replace_bearer() }
    Admin::SetGrant { .. }          => { "oca--------" "-----------" set_grant() }
    Admin::SetSharedGrant { .. }    => { "oca--------" "-----------" set_shared_grant() }
    Admin::RemoveSharedGrant { .. } => { "oca--------" "-----------" remove_shared_grant() }
    Admin::Revoke { .. }            => { "oca--------" "-----------" revoke() }
    Admin::AddIssuer { .. }         => { "oca--------" "-----------" add_issuer() }
    Admin::RemoveIssuer { .. }      => { "oca--------" "-----------" remove_issuer() }
    Admin::RevokeUser { .. }        => { "oca--------" "-----------" revoke_user() }
    Admin::ReinstateUser { .. }     => { "oca--------" "-----------" reinstate_user() }
    Admin::Deploy { .. }            => { "oca--------" "-----------" deploy() }
    Admin::RollBackPlugin { .. }    => { "oca--------" "-----------" roll_back() }
    Admin::RemovePlugin { .. }      => { "oca--------" "-----------" remove_plugin() }
    Admin::CreateSink { .. }        => { "oca--------" "-----------" create_sink() }
    Admin::ReplaySink { .. }        => { "oca--------" "-----------" replay_sink() }
    Admin::DiscardDeadLetters { .. }
                                    => { "oca--------" "-----------" discard_dead_letters() }
    Admin::DropSink { .. }          => { "oca--------" "-----------" drop_sink() }
    Admin::Activate                 => { "oca--------" "-----------" activate() }
}

table! { REQUESTS: Request = std::convert::identity;
    //                             at a core     at a relay
    Request::Get(_)           => { "ocaeubr----" "ocaeubr----" get(Ours)
                                   "oca-u------" "oca-u------" get(Near)
                                   "oca-u------" "-----------" get(Far)
                                   "-----------" "-----------" get_a_component()
                                   "oc-e-------" "oc-e-------" get_as_the_admin(Ours)
                                   "oc---------" "oc---------" get_as_the_admin(Near)
                                   "oc---------" "-----------" get_as_the_admin(Far) }
    Request::Query(_)         => { "ocaeubr----" "ocaeubr----" scan(Ours)
                                   "oca-u------" "oca-u------" scan(Near)
                                   "oca-u------" "-----------" scan(Far)
                                   "oca-u------" "-----------" scan_a_whole_namespace()
                                   "ocaeubr----" "ocaeubr----" scan_by_an_index(Ours)
                                   "oca-u------" "oca-u------" scan_by_an_index(Near)
                                   "ocaeubr----" "ocaeubr----" read_events(Ours)
                                   "oca-u------" "oca-u------" read_events(Near)
                                   ".......----" ".......----" scan_on_from_a_token_of(Near) }
    Request::Snapshot(_)      => { "ocaeubr----" "ocaeubr----" snapshot(Ours)
                                   "oca-u------" "oca-u------" snapshot(Near)
                                   "oca-u------" "-----------" snapshot(Far) }
    Request::Live(_)          => { "ocaeubr----" "ocaeubr----" live(Ours)
                                   "oca-u------" "oca-u------" live(Near)
                                   "oca-u------" "-----------" live(Far) }
    Request::Search(_)        => { "ocaeubr----" "ocaeubr----" search(Ours)
                                   "oca-u------" "oca-u------" search(Near)
                                   "oca-u------" "-----------" search(Far)
                                   "ocaeubr----" "ocaeubr----" search_a_whole_namespace() }
    Request::Aggregate(_)     => { "ocaeubr----" "ocaeubr----" aggregate(Ours)
                                   "oca-u------" "oca-u------" aggregate(Near)
                                   "oca-u------" "-----------" aggregate(Far) }
    Request::GetChunk(_)      => { "ocaeubr----" "ocaeubr----" get_chunk(Ours)
                                   "oca-u------" "oca-u------" get_chunk(Near)
                                   "oca-u------" "-----------" get_chunk(Far) }
    Request::Watch(_)         => { "ocaeubr----" "ocaeubr----" watch(Ours, Start::Oldest)
                                   "oca-u------" "oca-u------" watch(Near, Start::Oldest)
                                   "oca-u------" "-----------" watch(Far, Start::Oldest)
                                   "ocaeubr----" "ocaeubr----" watch(Ours, Start::State)
                                   "oca-u------" "oca-u------" watch(Near, Start::State)
                                   "ocaeubrwfn-" "ocaeubrwf--" watch_everything() }
    Request::Follow(_)        => { "---e-------" "o--e-------" follow_from_nothing()
                                   "---e-------" "o--e-------" follow_the_log_claiming_everything()
                                   "---e-------" "o--e-------" follow_serving_all_clients()
                                   "---e-------" "o--e-------" resume_a_copy_of_everything() }
    Request::Introduce { .. } => { "---e-------" "o--e-------" introduce(Ours)
                                   "-----------" "o----------" introduce(Near)
                                   "-----------" "-----------" introduce(Far)
                                   "-----------" "-----------" introduce_without_the_key() }
    Request::RangeDigests { .. }    => { "---e-------" "o--e-------" survey(Ours)
                                   "---~-------" "o--~-------" survey(Near)
                                   "---~-------" "~--~-------" survey(Far) }
    Request::Rows(_)          => { "---e-------" "o--e-------" rows(Ours)
                                   "-----------" "o----------" rows(Near)
                                   "-----------" "-----------" rows_of_every_item() }
    Request::FilteredDigests { .. }
                              => { "---e-------" "o--e-------" filtered_survey(Ours)
                                   "---~-------" "o--~-------" filtered_survey(Near)
                                   "---~-------" "~--~-------" filtered_survey(Far) }
    Request::FilteredRows { .. }
                              => { "---e-------" "o--e-------" filtered_rows(Ours)
                                   "---~-------" "o--~-------" filtered_rows(Near) }

    Request::Write(_)         => { "ocaeub-w---" "ocaeub-w---" put(Ours, Mode::Serial)
                                   "oca-u------" "oca-u------" put(Near, Mode::Serial)
                                   "oca-u------" "-----------" put(Far, Mode::Serial)
                                   "ocaeub-w---" "ocaeub-w---" put(Ours, Mode::Timestamp)
                                   "oca-u------" "oca-u------" put(Near, Mode::Timestamp)
                                   "oca-u------" "oca-u------" put_ours_and_near(Mode::Serial)
                                   "oca-u------" "oca-u------" put_ours_and_near(Mode::Timestamp)
                                   "oca-u------" "oca-u------" put_independently(Near)
                                   "oca-u------" "oca-u------" delete(Near)
                                   "oca-u------" "oca-u------" delete_record(Near)
                                   "ocaeub-w---" "ocaeub-w---" append(Ours)
                                   "oca-u------" "oca-u------" append(Near)
                                   "ocaeub-w---" "ocaeub-w---" append_buffered(Ours)
                                   "oca-u------" "oca-u------" append_buffered(Near)
                                   "oc---------" "oc---------" put_as_the_admin(Near) }
    Request::PutChunk { .. }  => { "ocaeub-w---" "ocaeub-w---" put_chunk(Ours)
                                   "oca-u------" "oca-u------" put_chunk(Near)
                                   "oca-u------" "-----------" put_chunk(Far)
                                   "oca--------" "-----------" put_chunk_of_a_component() }
    Request::FinishUpload { .. }      => { "ocaeub-w---" "ocaeub-w---" seal(Ours)
                                   "oca-u------" "oca-u------" seal(Near) }
    Request::Deliver(_)       => { "---e-------" "o--e-------" deliver(Ours)
                                   "-----------" "o----------" deliver(Near)
                                   "-----------" "o----------" deliver_as_the_admin(Near)
                                   "---e-------" "o--e-------" deliver_a_call(Ours)
                                   "-----------" "o----------" deliver_a_call(Near) }
    Request::Call(_)          => { "ocaeub--f--" "ocaeub--f--" call(Ours)
                                   "oca-u------" "oca-u------" call(Near)
                                   "oca-u------" "-----------" call(Far)
                                   "ocaeub-----" "ocaeub-----" call_to_read(Ours)
                                   "oca-u------" "oca-u------" call_to_read(Near)
                                   "oca-u------" "-----------" call_to_read(Far)
                                   "ocaeub-----" "ocaeub-----" call_to_write(Ours)
                                   "oca-u------" "oca-u------" call_to_write(Near)
                                   "ocaeub-----" "ocaeub-----" queue_a_call_to_write(Ours)
                                   "oca-u------" "oca-u------" queue_a_call_to_write(Near)
                                   "ocaeub--f--" "ocaeub--f--" call_as_owner_to_write(Ours)
                                   "-----------" "-----------" call_as_owner_to_write(Near) }

    Request::Delay { .. }     => { "ocaeub-w---" "ocaeub-w---" delay_a_put(Ours)
                                   "oca-u------" "oca-u------" delay_a_put(Near)
                                   "oca-u------" "-----------" delay_a_put(Far)
                                   "ocaeub--f--" "ocaeub--f--" delay_a_call(Ours)
                                   "oca-u------" "oca-u------" delay_a_call(Near) }
    Request::Delayed { .. }   => { "ocaeubrwfn-" "ocaeubrwf--" delayed() }
    Request::CancelDelayed { .. }
                              => { "oca???????-" "?????????--" cancel_anothers_task() }
    Request::Sinks            => { "oca--------" "-----------" sinks() }
    Request::DeadLetters { .. }
                              => { "oca--------" "-----------" dead_letters() }
    Request::CheckSchema { .. }
                              => { "oca--------" "-----------" check_schema() }
    Request::Namespace(_)     => { "ocaeubrw---" "ocaeubrw---" namespace(Ours)
                                   "oca-u------" "-----------" namespace(Far) }
    Request::Namespaces       => { "ocaeubrwfn-" "ocaeubrwf--" namespaces() }
    Request::Plugins          => { "ocaeubrwfn-" "ocaeubrwf--" plugins() }
    Request::Indexes          => { "ocaeubrwfn-" "ocaeubrwf--" indexes() }
    Request::Status           => { "ocaeubrwfn-" "ocaeubrwf--" status() }
    Request::Head { .. }      => { "ocaeubrwfn-" "ocaeubrwf--" head() }
    Request::Sync             => { "ocaeubrwfn-" "ocaeubrwf--" sync() }
    Request::Renew { .. }     => { "ocaeubrwfn-" "ocaeubrwf--" renew()
                                   "-----------" "-----------" renew_another_key() }
    Request::RenewToken(_)    => { "-----------" "-----------" renew_token()
                                   "-----------" "-----------" renew_token_of_another() }
    Request::RefreshKeys { .. }
                              => { "oc-e-------" "o--e-------" refresh_keys() }
    Request::Report(_)        => { "---e-------" "o--e-------" report() }
    Request::Prompt(_)        => { "---e-------" "o--e-------" prompt() }

    Request::Admin { .. }     => { "oc---------" "-----------" create_namespace_as_the_admin() }
    Request::Members          => { "oca--------" "-----------" members() }
    Request::ListMembers(_)   => { "oca--------" "-----------" list_members() }
    Request::SharedGrants { .. }
                              => { "oca--------" "-----------" shared_grants() }
    Request::Issuers          => { "oca--------" "-----------" issuers() }
    Request::Invite(_)        => { "oca--------" "-----------" invite() }
    Request::PluginRequest(Compact { .. })
                              => { "oca--------" "-----------" compact() }
    Request::PluginRequest(DryRun { .. })
                              => { "oca--------" "-----------" dry_run() }
    Request::PluginRequest(Usage)   => { "oca--------" "oca--------" usage() }
    Request::PluginRequest(Logs { .. })
                              => { "oca--------" "oca--------" logs() }
    Request::Disk             => { "oca--------" "oca--------" disk() }
    Request::Cores            => { "oca--------" "-----------" cores() }
    Request::ChangeCluster(Promote { .. })
                              => { "oca--------" "-----------" promote() }
    Request::ChangeCluster(Remove { .. })
                              => { "oca--------" "-----------" remove_core() }
    Request::ChangeCluster(TransferLeader { .. })
                              => { "oca--------" "-----------" transfer_leader() }
    Request::ChangeCluster(AcceptClock)
                              => { "oca--------" "-----------" accept_clock() }
    Request::OpenChannel(Backup) => { "oca--------" "-..--------" open_channel(Backup) }
    Request::OpenChannel(Raft)   => { "oc---------" "-.---------" open_channel(Raft) }
    Request::Join(_)          => { "oc---------" "-----------" join() }
    Request::Enrol(_)         => { "oc---------" "-----------" enrol() }
    Request::Heartbeat(_)         => { "oc---------" "-----------" pulse() }
    Request::ExchangeLastSeen(_)
                              => { "oc---------" "-----------" exchange_last_seen() }

    Request::Outbox { .. }    => { "...--------" "oca--------" outbox() }
    Request::Dismiss { .. }   => { "...--------" "oca--------" dismiss() }
    Request::Decision(_)      => { "...--------" "oca--------" decision() }
    Request::Verify { .. }    => { "...--------" "oca--------" verify() }
    // Last, since they take the data off the relays.
    Request::SetScopes(_)     => { "...--------" "oca--------" set_scopes() }
    Request::SetFilteredScopes { .. }
                              => { "...--------" "oca--------" set_filtered_scopes() }
}
