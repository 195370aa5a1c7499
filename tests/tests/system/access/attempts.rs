//! The request of each row, what it needs beforehand, and what shows that it succeeded.

use std::cell::RefCell;
use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use foreshore::admin::{Admin, Invite, NewNamespace};
use foreshore::catalog::{PLUGIN_NAMESPACE, PluginSettings};
use foreshore::cluster::{ClusterChange, Join, Pulse};
use foreshore::feed::{CopyPlan, Cut, Follow};
use foreshore::plugin::Inquiry;
use foreshore::{
    Aggregate, Append, Call, Delete, DeleteRange, Get, Grant, Interval, LargeValue, Made, Metric,
    Mode, Position, Put, Query, QueuedCall, Report, RequestId, Role, Rule, Scope, Scopes, Search,
    Start, Statistic, UploadId, Value, VectorIndex, Watch, Write,
};
use foreshore_tests::{grant, plugin, scopes};
use foreshore_wire::{ChunkId, Delivery, Enrol, Profile, Reply, Request, Ticket, Topic, Work};
use serde_json::json;

use super::stage::{Door, Region, Stage, UPLOAD, VECTOR, grant_of};

/// The BLAKE3 hash of `abc`.
const ABC_DIGEST: &[u8] = b"\x64\x37\xb3\xac\x38\x46\x51\x33\xff\xb6\x3b\x75\x27\x3a\x8d\xb5\
                            \x48\xc5\x58\x46\x5d\x79\xdb\x03\xfd\x35\x9c\x6c\xd5\xbd\x9d\x85";

/// One holder's turn at one row, at one door.
pub struct Cell<'a> {
    pub stage: &'a Stage,
    pub holder: char,
    pub door: Door,
    /// Names whatever the request makes or changes. The refused cells of a row share one.
    pub number: u64,
    /// The numbers that have been prepared for.
    pub prepared: &'a RefCell<HashSet<u64>>,
}

pub struct Attempt {
    pub request: Request,
    /// Whom the request claims to be forwarded for.
    pub via: Vec<String>,
    pub proof: Proof,
}

pub enum Proof {
    /// The reply holds this text.
    Says(String),
    /// The core's log gains a change that holds this text.
    Commits(String),
    /// The reply to a further request, by the node's own identity, comes to hold this text.
    Then(Door, Box<Request>, String),
}

pub fn says(request: Request, text: impl Into<String>) -> Attempt {
    Attempt { request, via: Vec::new(), proof: Proof::Says(text.into()) }
}

fn then(request: Request, door: Door, check: Request, text: impl Into<String>) -> Attempt {
    Attempt { request, via: Vec::new(), proof: Proof::Then(door, check.into(), text.into()) }
}

fn as_the_admin(attempt: Attempt) -> Attempt {
    Attempt { via: vec!["admin".into()], ..attempt }
}

fn canary_record(region: Region) -> (String, String) {
    region.record(Mode::Serial, &region.canary("id"))
}

fn shows_the_value(request: Request, region: Region) -> Attempt {
    says(request, region.canary("value"))
}

fn everything() -> Cut {
    Cut { scopes: Scopes::all(), grant: Grant::everything() }
}

fn follow(held: Option<(Position, Cut)>, copying: Option<(Position, CopyPlan)>) -> Attempt {
    let follow = Follow { wanted: Scopes::all(), held, copying, has_alternatives: false };
    shows_the_value(Request::Follow(follow.into()), Region::Ours)
}

impl Cell<'_> {
    pub fn name(&self) -> String {
        format!("cell{:05}", self.number)
    }

    pub async fn prepare(&self, work: impl Future) {
        if self.prepared.borrow_mut().insert(self.number) {
            work.await;
        }
    }

    pub fn commits(&self, request: Request) -> Attempt {
        Attempt { request, via: Vec::new(), proof: Proof::Commits(self.name()) }
    }

    /// A list that holds `entry` if the holder is to see it, and may otherwise be empty.
    fn lists(&self, request: Request, entry: &str, is_shown: fn(&Grant) -> bool) -> Attempt {
        says(request, if is_shown(&grant_of(self.holder)) { entry } else { "" })
    }
}

/// Reads.
impl Cell<'_> {
    pub async fn get(&self, region: Region) -> Attempt {
        let (ns, id) = canary_record(region);
        shows_the_value(Request::Get(Get { ns, id, key: Bytes::new() }), region)
    }

    pub async fn get_a_component(&self) -> Attempt {
        let (ns, id) = (PLUGIN_NAMESPACE.into(), "probe/".into());
        says(Request::Get(Get { ns, id, key: Bytes::new() }), "item")
    }

    pub async fn get_as_the_admin(&self, region: Region) -> Attempt {
        as_the_admin(self.get(region).await)
    }

    pub async fn scan(&self, region: Region) -> Attempt {
        shows_the_value(Request::Query(Query::scope(region.scope(Mode::Serial)).into()), region)
    }

    pub async fn scan_by_an_index(&self, region: Region) -> Attempt {
        let query =
            Query::scope(region.scope(Mode::Timestamp)).filter("$ > 'canary'".parse().unwrap());
        shows_the_value(Request::Query(query.into()), region)
    }

    pub async fn read_events(&self, region: Region) -> Attempt {
        let (ns, series) = region.record(Mode::Timestamp, "series");
        shows_the_value(
            Request::Query(Query::events(ns, series, Interval::default()).into()),
            region,
        )
    }

    pub async fn aggregate(&self, region: Region) -> Attempt {
        let query = Query::scope(region.scope(Mode::Timestamp));
        match region {
            // It holds bytes, which can only be counted.
            Region::Far => says(
                Request::Aggregate(Aggregate::new(query, Statistic::Count, None).into()),
                "matched",
            ),
            _ => shows_the_value(
                Request::Aggregate(Aggregate::new(query, Statistic::Distinct, None).into()),
                region,
            ),
        }
    }

    pub async fn scan_a_whole_namespace(&self) -> Attempt {
        shows_the_value(Request::Query(Query::scope(Scope::new("stock", "")).into()), Region::Near)
    }

    pub async fn scan_on_from_a_token_of(&self, region: Region) -> Attempt {
        let first = Query::scope(region.scope(Mode::Serial)).limit(1);
        let token = self.stage.cluster().admin.page(first).await.unwrap().next.unwrap();
        let query = Query::scope(Region::Ours.scope(Mode::Serial)).resume(token);
        says(Request::Query(query.into()), "page")
    }

    pub async fn search(&self, region: Region) -> Attempt {
        let search = Search::new(region.scope(Mode::Serial), &VECTOR);
        shows_the_value(Request::Search(search.into()), region)
    }

    pub async fn search_a_whole_namespace(&self) -> Attempt {
        let search = Search::new(Scope::new("stock", ""), &VECTOR);
        shows_the_value(Request::Search(search.into()), Region::Ours)
    }

    pub async fn get_chunk(&self, region: Region) -> Attempt {
        let (ns, id) = canary_record(region);
        shows_the_value(Request::GetChunk(ChunkId { ns, id, upload: UPLOAD, index: 0 }), region)
    }

    pub async fn watch(&self, region: Region, start: Start) -> Attempt {
        let watch = Watch::new(region.scope(Mode::Serial)).start(start).with_previous().finite();
        shows_the_value(Request::Watch(watch.into()), region)
    }

    pub async fn watch_everything(&self) -> Attempt {
        let watch = Watch::new(Scope::all()).start(Start::Oldest).with_previous().finite();
        let value = Region::Ours.canary("value");
        self.lists(Request::Watch(watch.into()), &value, |grant| !grant.read.is_empty())
    }

    pub async fn follow_from_nothing(&self) -> Attempt {
        follow(None, None)
    }

    pub async fn follow_the_log_claiming_everything(&self) -> Attempt {
        follow(Some((self.stage.beginning, everything())), None)
    }

    pub async fn resume_a_copy_of_everything(&self) -> Attempt {
        let plan = CopyPlan { target: everything(), kept: None, cursor: Bytes::new() };
        follow(None, Some((self.stage.beginning, plan)))
    }

    pub async fn survey(&self, region: Region) -> Attempt {
        let scopes = vec![region.scope(Mode::Serial)].into();
        says(Request::Survey { scopes, from: Bytes::new() }, region.canary("id"))
    }

    pub async fn rows(&self, region: Region) -> Attempt {
        let survey = self.stage.ask(Door::Relay, self.survey(region).await.request).await;
        let Reply::Survey(survey) = survey else { panic!("{survey:?}") };
        shows_the_value(Request::Rows(survey.summaries[0].range.clone()), region)
    }

    pub async fn rows_of_every_item(&self) -> Attempt {
        says(Request::Rows(Bytes::from_static(&[2])..Bytes::from_static(&[3])), "rows")
    }
}

/// Writes and calls.
impl Cell<'_> {
    pub fn new_item(&self, region: Region, mode: Mode) -> Put {
        let (ns, id) = region.record(mode, &self.name());
        Put::new(ns, id, "1")
    }

    fn write(&self, write: impl Into<Write>) -> Attempt {
        self.commits(Request::Write(write.into()))
    }

    pub async fn put(&self, region: Region, mode: Mode) -> Attempt {
        self.write(self.new_item(region, mode))
    }

    fn event(&self, region: Region) -> Write {
        let (ns, series) = region.record(Mode::Timestamp, &self.name());
        Append::new(ns, series, (SystemTime::now().into(), "id"), "1").unwrap().into()
    }

    pub async fn append(&self, region: Region) -> Attempt {
        self.write(self.event(region))
    }

    pub async fn append_buffered(&self, region: Region) -> Attempt {
        self.write(self.event(region).buffered())
    }

    pub async fn put_ours_and_near(&self, mode: Mode) -> Attempt {
        self.write(Write::from_iter([Region::Ours, Region::Near].map(|it| self.new_item(it, mode))))
    }

    pub async fn put_independently(&self, region: Region) -> Attempt {
        self.write(Write::from(self.new_item(region, Mode::Timestamp)).independent())
    }

    pub async fn put_as_the_admin(&self, region: Region) -> Attempt {
        as_the_admin(self.put(region, Mode::Timestamp).await)
    }

    async fn old_record(&self, region: Region) -> (String, String) {
        let put = Request::Write(self.new_item(region, Mode::Serial).into());
        self.prepare(self.stage.ask(Door::Leader, put)).await;
        region.record(Mode::Serial, &self.name())
    }

    pub async fn delete(&self, region: Region) -> Attempt {
        let (ns, id) = self.old_record(region).await;
        self.write(Delete::new(ns, id))
    }

    pub async fn delete_record(&self, region: Region) -> Attempt {
        let (ns, id) = self.old_record(region).await;
        self.write(DeleteRange::record(ns, id))
    }

    fn chunk(&self, (ns, id): (String, String)) -> ChunkId {
        ChunkId { ns, id, upload: UploadId(self.number), index: 0 }
    }

    pub async fn put_chunk(&self, region: Region) -> Attempt {
        let chunk = self.chunk(region.record(Mode::Serial, &self.name()));
        let put = Request::PutChunk { chunk: chunk.clone(), bytes: "abc".into() };
        then(put, Door::Leader, Request::GetChunk(chunk), "abc")
    }

    pub async fn put_chunk_of_a_component(&self) -> Attempt {
        let chunk = self.chunk((PLUGIN_NAMESPACE.into(), self.name() + "/"));
        says(Request::PutChunk { chunk, bytes: "abc".into() }, "position")
    }

    pub async fn seal(&self, region: Region) -> Attempt {
        self.prepare(self.stage.ask(Door::Leader, self.put_chunk(region).await.request)).await;
        let value = LargeValue { upload: UploadId(self.number), len: 3, digest: ABC_DIGEST.into() };
        let put = Put { value: Value::Large(value.clone()), ..self.new_item(region, Mode::Serial) };
        let seal = Request::Seal { ns: put.ns.clone(), id: put.id.clone(), value };
        then(seal, Door::Leader, Request::Write(put.into()), "applied")
    }

    fn delivery(&self, via: Vec<String>, work: Work) -> Attempt {
        let delivery = Delivery { via, incarnations: Default::default(), work };
        self.commits(Request::Deliver(vec![delivery]))
    }

    pub async fn deliver(&self, region: Region) -> Attempt {
        self.delivery(Vec::new(), Work::Write(self.new_item(region, Mode::Timestamp).into()))
    }

    pub async fn deliver_as_the_admin(&self, region: Region) -> Attempt {
        let write = self.new_item(region, Mode::Timestamp).into();
        self.delivery(vec!["admin".into()], Work::Write(write))
    }

    fn writing_call(&self, plugin: &str, region: Region) -> Call {
        let (ns, id) = region.record(Mode::Serial, &self.name());
        Call::new(plugin, "put", json!({"ns": ns, "id": id, "value": 1}).to_string())
    }

    pub async fn deliver_a_call(&self, region: Region) -> Attempt {
        let plugins = self.stage.cluster().admin.plugins().await.unwrap();
        let hash = plugins.into_iter().find(|it| it.name == region.plugin()).unwrap().hash;
        let made = Made::new(SystemTime::now().into(), hash, self.number);
        let call = self.writing_call(&region.plugin(), Region::Ours);
        self.delivery(Vec::new(), Work::Call(QueuedCall { call, made }))
    }

    pub async fn call(&self, region: Region) -> Attempt {
        says(Request::Call(Call::new(region.plugin(), "context", "null")), region.canary("config"))
    }

    pub async fn call_to_read(&self, region: Region) -> Attempt {
        let (ns, id) = canary_record(region);
        let call = Call::new("probe", "get", json!({"ns": ns, "id": id}).to_string());
        shows_the_value(Request::Call(call), region)
    }

    pub async fn call_to_write(&self, region: Region) -> Attempt {
        self.commits(Request::Call(self.writing_call("probe", region)))
    }

    pub async fn queue_a_call_to_write(&self, region: Region) -> Attempt {
        self.commits(Request::Call(self.writing_call("probe", region).queued()))
    }

    pub async fn call_as_owner_to_write(&self, region: Region) -> Attempt {
        self.commits(Request::Call(self.writing_call("owner", region)))
    }
}

/// What any member or any edge may ask.
impl Cell<'_> {
    pub async fn namespace(&self, region: Region) -> Attempt {
        says(Request::Namespace(region.scope(Mode::Serial).ns().into()), "plane")
    }

    pub async fn namespaces(&self) -> Attempt {
        self.lists(Request::Namespaces, "stock", |grant| grant.touches("stock"))
    }

    pub async fn plugins(&self) -> Attempt {
        self.lists(Request::Plugins, "probe", |grant| grant.may_call("probe"))
    }

    pub async fn indexes(&self) -> Attempt {
        match self.door {
            Door::OuterRelay => says(Request::Indexes, "indexes"),
            _ => self.lists(Request::Indexes, "plane", |grant| grant.read.touches("stock")),
        }
    }

    pub async fn status(&self) -> Attempt {
        says(Request::Status, &self.stage.line('o', self.door).profile().member().name)
    }

    pub async fn head(&self) -> Attempt {
        says(Request::Head { within: Some(self.stage.beginning) }, "position")
    }

    pub async fn sync(&self) -> Attempt {
        says(Request::Sync, "position")
    }

    fn profile(&self) -> &Profile {
        self.stage.line(self.holder, self.door).profile()
    }

    pub async fn renew(&self) -> Attempt {
        let signing_request = self.profile().signing_request().unwrap();
        says(Request::Renew { signing_request }, "certificate")
    }

    pub async fn renew_another_key(&self) -> Attempt {
        let other = Profile::load(self.stage.cluster().path(&Region::Near.canary("member")));
        let signing_request = other.unwrap().signing_request().unwrap();
        says(Request::Renew { signing_request }, "certificate")
    }

    pub async fn report(&self) -> Attempt {
        let (version, upstream, lag, pending, rejected, problem, serving) = Default::default();
        let report = Report {
            version,
            upstream,
            upstream_name: None,
            lag,
            pending,
            rejected,
            problem,
            serving,
        };
        says(Request::Report(report), "time")
    }
}

/// Changes to the catalog.
impl Cell<'_> {
    pub fn change(&self, change: Admin) -> Attempt {
        let request = RequestId::Named(self.name());
        self.commits(Request::Admin { change: change.into(), request })
    }

    pub async fn old_namespace(&self) -> String {
        let (cluster, name) = (self.stage.cluster(), self.name());
        self.prepare(async {
            cluster.namespace(&name, Mode::Serial).await;
            let index = VectorIndex::new("old", 2, Metric::L2);
            cluster.admin.create_vector_index(&name, index).await.unwrap();
        })
        .await;
        name
    }

    async fn old_member(&self, role: Role) -> String {
        self.prepare(self.stage.enrol(&self.name(), role, Grant::default())).await;
        self.name()
    }

    /// With a version before the present one.
    async fn old_plugin(&self) -> String {
        self.prepare(async {
            for read in [scopes("stock"), scopes("notes")] {
                let settings = PluginSettings { read, ..PluginSettings::default() };
                self.stage.deploy(&self.name(), "counter", settings).await;
            }
        })
        .await;
        self.name()
    }

    pub async fn create_namespace(&self) -> Attempt {
        self.change(Admin::CreateNamespace(NewNamespace::new(self.name())))
    }

    pub async fn create_namespace_as_the_admin(&self) -> Attempt {
        as_the_admin(self.create_namespace().await)
    }

    pub async fn alter_namespace(&self) -> Attempt {
        let rules = vec![Rule::Ttl(Some(Duration::from_hours(1)))];
        self.change(Admin::AlterNamespace { name: self.old_namespace().await, rules })
    }

    pub async fn drop_namespace(&self) -> Attempt {
        self.change(Admin::DropNamespace { name: self.old_namespace().await })
    }

    pub async fn create_index(&self) -> Attempt {
        let index = VectorIndex::new("new", 2, Metric::Dot);
        self.change(Admin::CreateVectorIndex { ns: self.old_namespace().await, index })
    }

    pub async fn create_field_index(&self) -> Attempt {
        let (ns, name) = (self.old_namespace().await, "new".into());
        self.change(Admin::CreateFieldIndex { ns, name, field: "a".parse().unwrap() })
    }

    pub async fn drop_index(&self) -> Attempt {
        self.change(Admin::DropIndex { ns: self.old_namespace().await, name: "old".into() })
    }

    pub async fn add_bearer(&self) -> Attempt {
        let (name, grant, secret_hash) = (self.name(), Grant::default(), "0".repeat(64));
        self.change(Admin::AddBearer { name, role: Role::Client, grant, secret_hash })
    }

    pub async fn set_grant(&self) -> Attempt {
        let member = self.old_member(Role::Client).await;
        self.change(Admin::SetGrant { member, grant: grant("stock/ours/", "") })
    }

    pub async fn revoke(&self) -> Attempt {
        self.change(Admin::Revoke { member: self.old_member(Role::Client).await })
    }

    pub async fn deploy(&self) -> Attempt {
        let component = Value::Inline(std::fs::read(plugin("counter")).unwrap().into());
        self.change(Admin::Deploy { name: self.name(), component, settings: Default::default() })
    }

    pub async fn roll_back(&self) -> Attempt {
        self.change(Admin::RollBackPlugin { name: self.old_plugin().await })
    }

    pub async fn remove_plugin(&self) -> Attempt {
        self.change(Admin::RemovePlugin { name: self.old_plugin().await })
    }
}

/// Running a cluster.
impl Cell<'_> {
    pub async fn members(&self) -> Attempt {
        says(Request::Members, Region::Far.canary("member"))
    }

    pub async fn invite(&self) -> Attempt {
        let invite = Invite::new(self.name(), Role::Client, Grant::default());
        // Revoking a name that has neither a member nor a ticket fails.
        let revoke = self.change(Admin::Revoke { member: self.name() }).request;
        then(Request::Invite(invite.into()), Door::Leader, revoke, "position")
    }

    pub async fn compact(&self) -> Attempt {
        says(Request::Inquiry(Inquiry::Compact { ns: "notes".into() }), "compacted")
    }

    pub async fn dry_run(&self) -> Attempt {
        let config = Some(r#"{"count":1}"#.into());
        let settings = PluginSettings { config, ..PluginSettings::default() };
        self.prepare(self.stage.deploy("trim", "keep-latest", settings)).await;
        let inquiry = Inquiry::DryRun { ns: "notes".into(), policy: Some("trim".into()) };
        says(Request::Inquiry(inquiry), "compacted")
    }

    pub async fn usage(&self) -> Attempt {
        says(Request::Inquiry(Inquiry::Usage), Region::Near.plugin())
    }

    pub async fn logs(&self) -> Attempt {
        let inquiry = Inquiry::Logs { plugin: Region::Near.plugin(), after: None };
        says(Request::Inquiry(inquiry), "logs")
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

    pub async fn converse(&self, topic: Topic) -> Attempt {
        let cluster = self.profile().cluster();
        says(Request::Converse(topic), if topic == Topic::Backup { cluster } else { "" })
    }

    /// The holder's Raft id, or the other core's if the holder has none.
    fn voter(&self) -> u64 {
        let own = std::fs::read_to_string(self.stage.folder(self.holder, self.door).join("voter"));
        let other = |_| std::fs::read_to_string(self.stage.other_core(self.door).dir.join("voter"));
        own.or_else(other).unwrap().trim().parse().unwrap()
    }

    fn voter_address(&self) -> String {
        let is_own = self.holder == 'o' && self.door.is_a_core();
        let core =
            if is_own { self.stage.node(self.door) } else { self.stage.other_core(self.door) };
        core.address.to_string()
    }

    pub async fn join(&self) -> Attempt {
        let join = Join { id: self.voter(), address: self.voter_address(), standby: true };
        says(Request::Join(join), "PRIVATE KEY")
    }

    /// With a key that has been enrolled before, as when the first answer was lost.
    pub async fn enrol(&self) -> Attempt {
        let (cluster, member) = (self.stage.cluster(), Region::Far.canary("member"));
        let name = format!("{}-{}-{:?}", self.name(), self.holder, self.door);
        let ticket = cluster.ticket(&name, Role::Client, Grant::default()).await;
        let secret = Bytes::copy_from_slice(ticket.parse::<Ticket>().unwrap().secret());
        let signing_request = Profile::load(cluster.path(&member)).unwrap().signing_request();
        let enrol = Enrol { secret, signing_request: signing_request.unwrap(), role: None };
        says(Request::Enrol(enrol.into()), "certificate")
    }

    pub async fn pulse(&self) -> Attempt {
        let (id, address, time) = (self.voter(), self.voter_address(), SystemTime::now().into());
        let (position, (version, problem, serving)) = (self.stage.beginning, Default::default());
        let pulse = Pulse { id, address, time, position, version, problem, serving };
        says(Request::Pulse(pulse.into()), self.stage.node(self.door).address.to_string())
    }
}

/// Running an edge.
impl Cell<'_> {
    pub async fn outbox(&self) -> Attempt {
        says(Request::Outbox { rejected: true, after: 0 }, "outbox")
    }

    pub async fn dismiss(&self) -> Attempt {
        says(Request::Dismiss { entry: None, retry: false }, "count")
    }

    pub async fn decision(&self) -> Attempt {
        let put = Request::Write(self.new_item(Region::Ours, Mode::Timestamp).into());
        let receipt = self.stage.ask(self.door, put).await;
        let Reply::Receipt(receipt) = receipt else { panic!("{receipt:?}") };
        says(Request::Decision(receipt.entry.unwrap_or(1)), "applied")
    }

    pub async fn verify(&self) -> Attempt {
        says(Request::Verify { repair: false }, "verification")
    }

    pub async fn set_scopes(&self) -> Attempt {
        let wanted = scopes(&format!("notes stock/ours/{}", self.name()));
        then(Request::SetScopes(wanted), self.door, Request::Status, self.name())
    }
}
