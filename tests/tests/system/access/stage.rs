//! The nodes, the holders of grants, and the canaries that lie outside those grants.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use foreshore::admin::NewNamespace;
use foreshore::catalog::PluginSettings;
use foreshore::{
    Append, Delay, Format, Grant, Metric, Mode, Position, Put, Role, Scope, Timestamp, UploadId,
    VectorIndex, Write,
};
use foreshore_net::{Client, Profile, SignIn, User};
use foreshore_protocol::{ChunkId, Context, Reply, Request};
use foreshore_tests::{Cluster, Cores, Process, TestIssuer, WAIT_LIMIT, grant, plugin, scopes};

use crate::scene::synced_edge;

/// As the [table](super::table) describes them.
pub const HOLDERS: &str = "ocaeubrwfnx";
/// Each is the subject of its own token.
pub const USERS: &str = "EBX";
/// A client whose shared grant covers what is ours and what is far.
pub const SHARER: &str = "sharer";
/// Its users have the grant of `b`.
pub const ISSUER: &str = "idp";
pub const VECTOR: [f32; 2] = [1.0, 0.0];
/// Every region has this chunk in the record of its canary.
pub const UPLOAD: UploadId = UploadId(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    /// What the narrow grants cover.
    Ours,
    /// Other records of the same namespaces, which the relays hold too.
    Near,
    /// Another namespace, outside the relays' grant.
    Far,
}

/// Where a request is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum EntryPoint {
    Leader,
    /// A core that passes most requests on.
    Standby,
    /// Behind the relay. It follows only `notes`, so it forwards reads of `stock` too.
    OuterRelay,
    Relay,
}

impl EntryPoint {
    pub const ALL: [Self; 4] = [Self::Leader, Self::Standby, Self::OuterRelay, Self::Relay];

    pub fn is_a_core(self) -> bool {
        matches!(self, Self::Leader | Self::Standby)
    }
}

impl Region {
    pub const ALL: [Self; 3] = [Self::Ours, Self::Near, Self::Far];

    /// Text that is found nowhere but in this region, as this kind of thing.
    pub fn canary(self, kind: &str) -> String {
        format!("canary-{self:?}-{kind}").to_lowercase()
    }

    pub fn canaries(self) -> Vec<String> {
        let kinds: &[&str] = match self {
            Self::Ours => &["id", "value"],
            Self::Near => &["id", "value", "prefix", "plugin", "config", "member"],
            Self::Far => &[
                "id",
                "value",
                "namespace",
                "plugin",
                "config",
                "member",
                "grant",
                "edge",
                "subject",
            ],
        };
        kinds.iter().map(|kind| self.canary(kind)).collect()
    }

    /// The far namespace is serial, whatever is asked for.
    pub fn scope(self, mode: Mode) -> Scope {
        let ns = if mode == Mode::Serial { "stock" } else { "notes" };
        match self {
            Self::Ours => Scope::new(ns, "ours/"),
            Self::Near => Scope::new(ns, self.canary("prefix") + "/"),
            Self::Far => Scope::new(self.canary("namespace"), ""),
        }
    }

    /// The namespace and the id of a record.
    pub fn record(self, mode: Mode, name: &str) -> (String, String) {
        let scope = self.scope(mode);
        (scope.ns().into(), format!("{}{name}", scope.prefix()))
    }

    /// A copy of `probe`, which reaches whatever its caller does.
    pub fn plugin(self) -> String {
        if self == Self::Ours { "probe".into() } else { self.canary("plugin") }
    }

    fn scopes(self) -> String {
        format!("{} {}", self.scope(Mode::Serial), self.scope(Mode::Timestamp))
    }

    fn grant(self) -> Grant {
        let owner = (self == Self::Ours).then(|| "owner".to_owned());
        let call = owner.into_iter().chain([self.plugin()]).collect();
        Grant { call, ..grant(&self.scopes(), &self.scopes()) }
    }
}

fn narrow_grant(holder: char) -> Option<Grant> {
    let (Grant { read, write, call, .. }, nothing) = (Region::Ours.grant(), Grant::default());
    Some(match holder.to_ascii_lowercase() {
        'e' | 'b' => Grant { read, write, call, ..nothing },
        'r' => Grant { read, ..nothing },
        'w' => Grant { write, ..nothing },
        'f' => Grant { call, ..nothing },
        'n' => nothing,
        _ => return None,
    })
}

pub fn grant_of(holder: char) -> Grant {
    narrow_grant(holder).unwrap_or_else(Grant::everything)
}

/// Whether a holder may learn anything of a region through this node.
pub fn is_cleared(holder: char, entry_point: EntryPoint, region: Region) -> bool {
    match (holder, region) {
        ('x' | 'X', _) => false,
        (_, Region::Ours) => !grant_of(holder).read.is_empty(),
        (_, Region::Near) => narrow_grant(holder).is_none(),
        (_, Region::Far) => narrow_grant(holder).is_none() && entry_point.is_a_core(),
    }
}

/// A user's connection to one node. `url` is the cluster's.
pub fn user_line(url: &str, token: String, role: Role, node: SocketAddr) -> Client {
    let user = User::new(&SignIn::with_token(url, token), role).unwrap();
    Client::new(&user, vec![node.to_string()])
}

pub struct Fixture {
    relay: Process,
    outer_relay: Process,
    cores: Cores,
    pub provider: TestIssuer,
    lines: HashMap<(char, EntryPoint), Client>,
    /// Before the canaries were planted, and within every node's log.
    pub beginning: Position,
}

impl Fixture {
    pub async fn set() -> Self {
        let mut cores = Cores::around(Cluster::start().await).await;
        cores.add(&["--standby"]).await;
        let (ours, near) = (Region::Ours.grant(), Region::Near.grant());
        let both = ours.read.union(&near.read);
        let call = &ours.call | &near.call;
        let granted = Grant { read: both.clone(), write: both, call, ..Grant::default() };
        let upstream = ["--upstream", &cores[0].address.to_string()];
        let (relay, _) = synced_edge(&cores.cluster, "relay", granted, &upstream).await;
        // The relays know these from the start, so that no request waits for a new feed.
        let address = relay.address.to_string();
        let behind =
            ["--upstream", &address, "--follow", "notes", "--serve", "e", "--serve", SHARER];
        let (outer_relay, db) =
            synced_edge(&cores.cluster, "outer", Grant::everything(), &behind).await;
        let beginning = db.sync().await.unwrap();
        let (provider, lines) = (TestIssuer::start().await, HashMap::new());
        let mut stage = Self { relay, outer_relay, cores, provider, lines, beginning };
        stage.admit_the_holders().await;
        stage.plant().await;
        stage.settle().await;
        stage
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cores.cluster
    }

    pub fn node(&self, entry_point: EntryPoint) -> &Process {
        match entry_point {
            EntryPoint::Leader => &self.cores[0],
            EntryPoint::Standby => &self.cores[1],
            EntryPoint::OuterRelay => &self.outer_relay,
            EntryPoint::Relay => &self.relay,
        }
    }

    pub fn other_core(&self, entry_point: EntryPoint) -> &Process {
        self.node(if entry_point == EntryPoint::Leader {
            EntryPoint::Standby
        } else {
            EntryPoint::Leader
        })
    }

    pub fn folder(&self, holder: char, entry_point: EntryPoint) -> PathBuf {
        match holder {
            'o' => self.node(entry_point).dir.clone(),
            'c' => self.other_core(entry_point).dir.clone(),
            'a' => self.cluster().path("admin"),
            _ => self.cluster().path(&holder.to_string()),
        }
    }

    /// It adds no checks of its own, and repeats nothing.
    pub fn line(&self, holder: char, entry_point: EntryPoint) -> &Client {
        &self.lines[&(holder, entry_point)]
    }

    /// Asks with the node's own identity, and must be answered.
    pub async fn ask(&self, entry_point: EntryPoint, request: Request) -> Reply {
        self.line('o', entry_point).request(request, Context::default(), WAIT_LIMIT).await.unwrap()
    }

    /// Waits until no outbox holds anything, and every node has caught up.
    pub async fn settle(&self) {
        for entry_point in
            [EntryPoint::OuterRelay, EntryPoint::Relay, EntryPoint::OuterRelay, EntryPoint::Standby]
        {
            self.ask(entry_point, Request::Sync).await;
        }
    }

    pub async fn enrol(&self, name: &str, role: Role, grant: Grant) -> Profile {
        let ticket = self.cluster().ticket(name, role, grant).await.parse().unwrap();
        let leader = [self.node(EntryPoint::Leader).address.to_string()];
        Profile::enrol(self.cluster().path(name), &ticket, &leader, None, WAIT_LIMIT).await.unwrap()
    }

    pub async fn deploy(&self, name: &str, component: &str, settings: PluginSettings) {
        let component = std::fs::read(plugin(component)).unwrap();
        self.cluster().admin.deploy(name, component.into(), settings).await.unwrap();
    }

    async fn admit_the_holders(&mut self) {
        for holder in HOLDERS.chars() {
            if !"oca".contains(holder) {
                let role = if holder == 'e' { Role::Edge } else { Role::Client };
                self.enrol(&holder.to_string(), role, grant_of(holder)).await;
            }
            for entry_point in EntryPoint::ALL {
                let profile = Profile::load(self.folder(holder, entry_point)).unwrap();
                let line = Client::new(&profile, vec![self.node(entry_point).address.to_string()]);
                self.lines.insert((holder, entry_point), line);
            }
        }
        self.cluster().admin.revoke("x").await.unwrap();
        let url = self.cluster().admin.cluster_url().await.unwrap();
        for user in USERS.chars() {
            let role = if user == 'E' { Role::Edge } else { Role::Client };
            for entry_point in EntryPoint::ALL {
                let token = self.provider.token(&user.to_string());
                let line = user_line(&url, token, role, self.node(entry_point).address);
                self.lines.insert((user, entry_point), line);
            }
        }
    }

    /// Each canary is in the state and in the log, in commits that touch other regions too.
    async fn plant(&self) {
        let admin = &self.cluster().admin;
        self.cluster().namespace("notes", Mode::Timestamp).await;
        for ns in ["stock", &Region::Far.canary("namespace")] {
            admin.create_namespace(NewNamespace::new(ns).format(Format::Bytes)).await.unwrap();
            admin.create_vector_index(ns, VectorIndex::new("plane", 2, Metric::L2)).await.unwrap();
        }
        admin.create_field_index("notes", "whole", "$".parse().unwrap()).await.unwrap();
        let value = |region: Region| format!("{:?}", region.canary("value"));
        for region in [Region::Ours, Region::Near] {
            let (ns, series) = region.record(Mode::Timestamp, "series");
            let event = Append::new(ns, series, (Timestamp::default(), "id"), value(region));
            admin.write(event.unwrap()).await.unwrap();
        }
        for suffix in ["", "", "-too"] {
            for mode in [Mode::Serial, Mode::Timestamp] {
                let put = |region: Region| {
                    let (ns, id) = region.record(mode, &(region.canary("id") + suffix));
                    Put::new(ns, id, value(region)).vector(&VECTOR)
                };
                admin.write(Write::from_iter(Region::ALL.map(put))).await.unwrap();
            }
        }
        for region in Region::ALL {
            let (ns, id) = region.record(Mode::Serial, &region.canary("id"));
            admin
                .delay(Put::new(&ns, &id, value(region)), Delay::after(super::later::NEVER))
                .await
                .unwrap();
            let (chunk, bytes) = (ChunkId { ns, id, upload: UPLOAD, index: 0 }, value(region));
            self.ask(EntryPoint::Leader, Request::PutChunk { chunk, bytes: bytes.into() }).await;
            let config = Some(format!("{:?}", region.canary("config")));
            let (read, write) = (scopes("*"), scopes("*"));
            let settings = PluginSettings { read, write, config, as_owner: false };
            self.deploy(&region.plugin(), "probe", settings).await;
        }
        let write = scopes(&Region::Ours.scopes());
        let as_owner = PluginSettings { write, as_owner: true, ..PluginSettings::default() };
        self.deploy("owner", "probe", as_owner).await;
        for region in [Region::Near, Region::Far] {
            let (stays, goes) = (region.canary("member"), region.canary("member") + "-too");
            self.enrol(&stays, Role::Client, Grant::default()).await;
            admin.set_grant(&stays, region.grant()).await.unwrap();
            self.enrol(&goes, Role::Client, region.grant()).await;
            admin.revoke(&goes).await.unwrap();
        }
        // No edge serves this one, though its grant is that of `e`.
        self.enrol(&Region::Far.canary("edge"), Role::Edge, Region::Ours.grant()).await;
        let shared = Region::Far.canary("grant");
        admin.set_shared_grant(&shared, Region::Far.grant()).await.unwrap();
        self.enrol(SHARER, Role::Client, Grant::default()).await;
        admin.set_grant_sharing(SHARER, &shared, Grant::default()).await.unwrap();
        let wider = Region::Far.grant().union(&Region::Ours.grant());
        admin.set_shared_grant(&shared, wider).await.unwrap();
        // No token has this claim, and no edge is to see that part of the template.
        let unclaimed = grant(&format!("{}/{{far}}/", Region::Far.canary("namespace")), "");
        let issuer = self.provider.new_issuer(ISSUER, unclaimed.union(&Region::Ours.grant()));
        admin.add_issuer(issuer).await.unwrap();
        for subject in ["X".into(), Region::Far.canary("subject")] {
            admin.revoke_user(ISSUER, &subject).await.unwrap();
        }
    }
}
