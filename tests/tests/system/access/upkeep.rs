//! The attempts at looking after cores and edges.

use std::time::SystemTime;

use bytes::Bytes;
use foreshore::admin::{Admin, Invite};
use foreshore::catalog::PluginSettings;
use foreshore::cluster::{ClusterChange, Heartbeat, Join};
use foreshore::last_seen::Exchange;
use foreshore::plugin::PluginRequest;
use foreshore::{FilteredScope, Grant, Mode, Role, Scope};
use foreshore_net::{Profile, Ticket};
use foreshore_protocol::{Enrol, Reply, Request, Topic};
use foreshore_tests::scopes;

use super::attempts::{Attempt, Cell, says, then};
use super::stage::{EntryPoint, Region};

impl Cell<'_> {
    pub async fn members(&self) -> Attempt {
        says(Request::Members, Region::Far.canary("member"))
    }

    pub async fn list_members(&self) -> Attempt {
        says(Request::ListMembers(Box::default()), Region::Far.canary("member"))
    }

    pub async fn exchange_last_seen(&self) -> Attempt {
        let first = Exchange { session: self.number, ..Exchange::default() };
        says(Request::ExchangeLastSeen(first.into()), "has_more")
    }

    pub async fn invite(&self) -> Attempt {
        let invite = Invite::new(self.name(), Role::Client, Grant::default());
        // Revoking a name that has neither a member nor a ticket fails.
        let revoke = self.change(Admin::Revoke { member: self.name() }).request;
        then(Request::Invite(invite.into()), EntryPoint::Leader, revoke, "position")
    }

    pub async fn compact(&self) -> Attempt {
        says(Request::PluginRequest(PluginRequest::Compact { ns: "notes".into() }), "compacted")
    }

    pub async fn dry_run(&self) -> Attempt {
        let config = Some(r#"{"count":1}"#.into());
        let settings = PluginSettings { config, ..PluginSettings::default() };
        self.prepare(self.stage.deploy("trim", "keep-latest", settings)).await;
        let plugin_request =
            PluginRequest::DryRun { ns: "notes".into(), policy: Some("trim".into()) };
        says(Request::PluginRequest(plugin_request), "compacted")
    }

    pub async fn usage(&self) -> Attempt {
        says(Request::PluginRequest(PluginRequest::Usage), Region::Near.plugin())
    }

    pub async fn logs(&self) -> Attempt {
        let plugin_request = PluginRequest::Logs { plugin: Region::Near.plugin(), after: None };
        says(Request::PluginRequest(plugin_request), "logs")
    }

    pub async fn disk(&self) -> Attempt {
        says(Request::Disk, "commit log")
    }

    pub async fn cores(&self) -> Attempt {
        says(Request::Cores, "standby")
    }

    pub async fn promote(&self) -> Attempt {
        says(Request::ChangeCluster(ClusterChange::Promote { core: "core".into() }), "done")
    }

    pub async fn remove_core(&self) -> Attempt {
        let core = self.old_member(Role::Core).await;
        self.commits(Request::ChangeCluster(ClusterChange::Remove { core }))
    }

    pub async fn transfer_leader(&self) -> Attempt {
        let change = ClusterChange::TransferLeader { to: Some("core".into()) };
        says(Request::ChangeCluster(change), "done")
    }

    pub async fn accept_clock(&self) -> Attempt {
        says(Request::ChangeCluster(ClusterChange::AcceptClock), "done")
    }

    pub async fn open_channel(&self, topic: Topic) -> Attempt {
        let cluster = self.profile().cluster();
        says(Request::OpenChannel(topic), if topic == Topic::Backup { cluster } else { "" })
    }

    /// The holder's Raft id, or the other core's if the holder has none.
    pub fn voter(&self) -> u64 {
        let own =
            std::fs::read_to_string(self.stage.folder(self.holder, self.entry_point).join("voter"));
        let other =
            |_| std::fs::read_to_string(self.stage.other_core(self.entry_point).dir.join("voter"));
        own.or_else(other).unwrap().trim().parse().unwrap()
    }

    pub fn voter_address(&self) -> String {
        let is_own = self.holder == 'o' && self.entry_point.is_a_core();
        let core = if is_own {
            self.stage.node(self.entry_point)
        } else {
            self.stage.other_core(self.entry_point)
        };
        core.address.to_string()
    }

    pub async fn join(&self) -> Attempt {
        let join = Join { id: self.voter(), address: self.voter_address(), standby: true };
        says(Request::Join(join), "PRIVATE KEY")
    }

    /// With a key that has been enrolled before, as when the first answer was lost.
    pub async fn enrol(&self) -> Attempt {
        let (cluster, member) = (self.stage.cluster(), Region::Far.canary("member"));
        let name = format!("{}-{}-{:?}", self.name(), self.holder, self.entry_point);
        let ticket = cluster.ticket(&name, Role::Client, Grant::default()).await;
        let secret = Bytes::copy_from_slice(ticket.parse::<Ticket>().unwrap().secret());
        let signing_request = Profile::load(cluster.path(&member)).unwrap().signing_request();
        let enrol = Enrol { secret, signing_request: signing_request.unwrap(), role: None };
        says(Request::Enrol(enrol.into()), "certificate")
    }

    pub async fn pulse(&self) -> Attempt {
        let (id, address, time) = (self.voter(), self.voter_address(), SystemTime::now().into());
        let (position, log_writes) = (self.stage.beginning, Some(0));
        let (version, problem, is_impaired, spare_bytes) = Default::default();
        let pulse = Heartbeat {
            id,
            address,
            urls: Vec::new(),
            time,
            position,
            version,
            problem,
            is_impaired,
            log_writes,
            spare_bytes,
        };
        says(
            Request::Heartbeat(pulse.into()),
            self.stage.node(self.entry_point).address.to_string(),
        )
    }
}

impl Cell<'_> {
    pub async fn outbox(&self) -> Attempt {
        says(Request::Outbox { rejected: true, after: 0 }, "outbox")
    }

    pub async fn dismiss(&self) -> Attempt {
        says(Request::Dismiss { entry: None, retry: false, request: None }, "count")
    }

    pub async fn decision(&self) -> Attempt {
        let put = Request::Write(self.new_item(Region::Ours, Mode::Timestamp).into());
        let receipt = self.stage.ask(self.entry_point, put).await;
        let Reply::Receipt(receipt) = receipt else { panic!("{receipt:?}") };
        says(Request::Decision(receipt.entry.unwrap_or(1)), "applied")
    }

    pub async fn verify(&self) -> Attempt {
        says(Request::Verify { repair: false }, "verification")
    }

    pub async fn set_filtered_scopes(&self) -> Attempt {
        let part = FilteredScope::new(Scope::new("notes", ""), format!("n = '{}'", self.name()));
        let (scopes, filtered) = (scopes(""), [part].into_iter().collect());
        let request = Request::SetFilteredScopes { scopes, filtered };
        then(request, self.entry_point, Request::Status, self.name())
    }

    pub async fn set_scopes(&self) -> Attempt {
        let wanted = scopes(&format!("notes stock/ours/{}", self.name()));
        then(Request::SetScopes(wanted), self.entry_point, Request::Status, self.name())
    }
}
