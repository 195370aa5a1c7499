//! The attempts at asking a node about itself and its catalog, and at changing that.

use std::time::Duration;

use foreshore::admin::{Admin, NewNamespace, NewToken, ReplaceToken};
use foreshore::catalog::PluginSettings;
use foreshore::{Grant, Metric, Mode, Report, RequestId, Role, Rule, Value, VectorIndex};
use foreshore_net::Profile;
use foreshore_protocol::Request;
use foreshore_tests::{grant, plugin, scopes};

use super::attempts::{Attempt, Cell, as_the_admin, says};
use super::stage::{EntryPoint, Region, SHARER};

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
        match self.entry_point {
            EntryPoint::OuterRelay => says(Request::Indexes, "indexes"),
            _ => self.lists(Request::Indexes, "plane", |grant| grant.read.touches("stock")),
        }
    }

    pub async fn status(&self) -> Attempt {
        let own = self.stage.line('o', self.entry_point).profile().unwrap();
        says(Request::Status, &own.member().name)
    }

    pub async fn head(&self) -> Attempt {
        says(Request::Head { within: Some(self.stage.beginning) }, "position")
    }

    pub async fn sync(&self) -> Attempt {
        says(Request::Sync, "position")
    }

    /// A user has none, and borrows that of the member with its letter.
    pub fn profile(&self) -> &Profile {
        self.stage.line(self.holder.to_ascii_lowercase(), self.entry_point).profile().unwrap()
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
            interval: None,
            feeds: None,
        };
        says(Request::Report(report), "time")
    }

    pub async fn prompt(&self) -> Attempt {
        says(Request::Prompt(Default::default()), "done")
    }
}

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

    pub async fn old_member(&self, role: Role) -> String {
        self.prepare(self.stage.enrol(&self.name(), role, Grant::default())).await;
        self.name()
    }

    /// With a version before the present one.
    pub async fn old_plugin(&self) -> String {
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

    pub async fn create_text_index(&self) -> Attempt {
        let index = foreshore::TextIndex::new("new", ["a".parse().unwrap()]);
        self.change(Admin::CreateTextIndex { ns: self.old_namespace().await, index })
    }

    pub async fn drop_index(&self) -> Attempt {
        self.change(Admin::DropIndex { ns: self.old_namespace().await, name: "old".into() })
    }

    pub async fn add_bearer(&self) -> Attempt {
        let new = NewToken::new(self.name(), Role::Client, Grant::default());
        self.change(new.change("0".repeat(64)))
    }

    pub async fn replace_bearer(&self) -> Attempt {
        let (admin, name) = (&self.stage.cluster().admin, self.name());
        self.prepare(async {
            admin.create_token(&name, Role::Client, Grant::default()).await.unwrap()
        })
        .await;
        self.change(ReplaceToken::new(name).change("1".repeat(64)))
    }

    pub async fn set_grant(&self) -> Attempt {
        let member = self.old_member(Role::Client).await;
        self.change(Admin::SetGrant { member, grant: grant("stock/ours/", ""), shared_grant: None })
    }

    pub async fn set_shared_grant(&self) -> Attempt {
        self.change(Admin::SetSharedGrant { name: self.name(), grant: grant("stock/ours/", "") })
    }

    pub async fn remove_shared_grant(&self) -> Attempt {
        let (admin, name) = (&self.stage.cluster().admin, self.name());
        self.prepare(async { admin.set_shared_grant(&name, Grant::default()).await.unwrap() })
            .await;
        self.change(Admin::RemoveSharedGrant { name })
    }

    pub async fn shared_grants(&self) -> Attempt {
        says(Request::SharedGrants { from: String::new() }, Region::Far.canary("grant"))
    }

    pub async fn introduce(&self, region: Region) -> Attempt {
        let name = if region == Region::Ours { SHARER.into() } else { region.canary("member") };
        let key = Profile::load(self.stage.cluster().path(&name)).unwrap().member().key.clone();
        says(Request::Introduce { name, key, is_edge: false }, "done")
    }

    pub async fn introduce_without_the_key(&self) -> Attempt {
        let (name, key) = (SHARER.into(), "0".repeat(64));
        says(Request::Introduce { name, key, is_edge: false }, "done")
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
