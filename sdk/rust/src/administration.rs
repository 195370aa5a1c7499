//! The catalog. A member may read the part that its grant touches. Changes need an administrator,
//! connected to a core.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::admin::{Admin, Invite, NewNamespace, NewToken, ReplaceToken};
use foreshore_model::catalog::{PLUGIN_NAMESPACE, Plugin, PluginSettings, plugin_record};
use foreshore_model::plugin::{Compaction, LogLine, PluginRequest, Usage};
use foreshore_model::{
    Grant, MemberPage, MemberQuery, MemberStatus, Namespace, Position, Result, Role, Rule,
    SharedGrant, Timestamp, limits,
};
use foreshore_net::Token;
use foreshore_protocol::requests;

use crate::Db;

/// What a deploy is allowed, beyond the timeout, for the core to compile the component.
const COMPILE_TIME_PER_KIB: Duration = Duration::from_millis(30);

impl Db {
    /// Its mode, format, rules and indexes.
    pub async fn namespace(&self, name: &str) -> Result<Namespace> {
        self.send(requests::Namespace(name.into())).await
    }

    /// Those that the grant touches, by name.
    pub async fn namespaces(&self) -> Result<Vec<Namespace>> {
        self.send(requests::Namespaces).await
    }

    /// Fails as a failed condition if the name is taken.
    pub async fn create_namespace(&self, new: NewNamespace) -> Result<Position> {
        self.administer(Admin::CreateNamespace(new)).await
    }

    /// Sets these rules, and leaves the others as they are.
    pub async fn alter_namespace(&self, name: &str, rules: Vec<Rule>) -> Result<Position> {
        self.administer(Admin::AlterNamespace { name: name.into(), rules }).await
    }

    /// Takes constant time; the sweeper frees the space afterwards.
    pub async fn drop_namespace(&self, name: &str) -> Result<Position> {
        self.administer(Admin::DropNamespace { name: name.into() }).await
    }

    /// Sweeps a namespace now: frees all that can be freed, and runs its policy on every record.
    pub async fn compact(&self, ns: &str) -> Result<Compaction> {
        let plugin_request = PluginRequest::Compact { ns: ns.into() };
        self.send(requests::PluginRequest(plugin_request)).await?.into_compacted()
    }

    /// What [`Db::compact`] would do, with `policy` in place of the namespace's own if one is named.
    pub async fn compact_dry_run(&self, ns: &str, policy: Option<&str>) -> Result<Compaction> {
        let plugin_request =
            PluginRequest::DryRun { ns: ns.into(), policy: policy.map(Into::into) };
        self.send(requests::PluginRequest(plugin_request)).await?.into_compacted()
    }

    /// Makes a ticket. Whoever holds it can become the member, so keep it as a secret.
    pub async fn invite(&self, invite: Invite) -> Result<String> {
        self.send(requests::Invite(Box::new(invite))).await
    }

    /// Adds a client or an admin that uses the HTTP API, and returns its bearer token, which lasts
    /// for 90 days. No node keeps the token, so it cannot be shown again.
    pub async fn create_token(&self, name: &str, role: Role, grant: Grant) -> Result<String> {
        self.create_token_with(NewToken::new(name, role, grant)).await
    }

    /// As [`Db::create_token`], with a shared grant or another lifetime.
    pub async fn create_token_with(&self, new: NewToken) -> Result<String> {
        let token = Token::new(&new.name);
        self.administer(new.change(token.secret_hash())).await?;
        Ok(token.to_string())
    }

    /// Returns a member's next bearer token. It stays the same member, with the same grant, and its
    /// earlier tokens work through the overlap.
    pub async fn replace_token(&self, replace: ReplaceToken) -> Result<String> {
        let token = Token::new(&replace.name);
        self.administer(replace.change(token.secret_hash())).await?;
        Ok(token.to_string())
    }

    /// Every member by name, with what the core has heard from it. For administrators.
    pub async fn members(&self) -> Result<Vec<MemberStatus>> {
        Ok(self.list_members(MemberQuery::default()).await?.members)
    }

    /// The members that a query matches, up to its limit. To go on, send the same query with the
    /// result's `next` as its `resume`. A listing by lag that the leader has forgotten, as after a
    /// failover, fails as not found.
    pub async fn list_members(&self, query: MemberQuery) -> Result<MemberPage> {
        let (mut all, mut rest) = (MemberPage::default(), Some(query));
        while let Some(query) = rest {
            rest = all.append(self.send(requests::ListMembers(query.clone().into())).await?, query);
        }
        Ok(all)
    }

    /// Replaces a member's whole grant, on its open connections too. It gives up any shared grant.
    pub async fn set_grant(&self, member: &str, grant: Grant) -> Result<Position> {
        self.administer(Admin::SetGrant { member: member.into(), grant, shared_grant: None }).await
    }

    /// As [`Db::set_grant`], to a shared grant as well as `own`.
    pub async fn set_grant_sharing(
        &self,
        member: &str,
        shared_grant: &str,
        own: Grant,
    ) -> Result<Position> {
        let (member, shared_grant) = (member.into(), Some(shared_grant.into()));
        self.administer(Admin::SetGrant { member, grant: own, shared_grant }).await
    }

    /// Creates a shared grant, or replaces it for all its members in one commit. In its scopes,
    /// `{name}` stands for each member's name.
    pub async fn set_shared_grant(&self, name: &str, grant: Grant) -> Result<Position> {
        self.administer(Admin::SetSharedGrant { name: name.into(), grant }).await
    }

    /// Every shared grant, by name. For administrators.
    pub async fn shared_grants(&self) -> Result<Vec<SharedGrant>> {
        let (mut all, mut from) = (Vec::new(), Some(String::new()));
        while let Some(first) = from {
            let page = self.send(requests::SharedGrants { from: first }).await?;
            from = SharedGrant::after(&page);
            all.extend(page);
        }
        Ok(all)
    }

    /// One shared grant. Fails as not found if there is none of this name.
    pub async fn shared_grant(&self, name: &str) -> Result<SharedGrant> {
        let page = self.send(requests::SharedGrants { from: name.into() }).await?;
        SharedGrant::first_if_named(page, name)
    }

    /// Fails as a failed condition while a member has it, or a ticket that can still be used.
    pub async fn remove_shared_grant(&self, name: &str) -> Result<Position> {
        self.administer(Admin::RemoveSharedGrant { name: name.into() }).await
    }

    /// Ends a member's access, and voids the unused tickets for its name.
    pub async fn revoke(&self, member: &str) -> Result<Position> {
        self.administer(Admin::Revoke { member: member.into() }).await
    }

    /// Adds a plugin or replaces it. A component that cannot run, or not with this config, is
    /// refused. The timeout grows with the component's size, since the core compiles it first.
    pub async fn deploy(
        &self,
        name: &str,
        component: Bytes,
        settings: PluginSettings,
    ) -> Result<Position> {
        limits::check_name("plugin", name)?;
        limits::PLUGIN.check(component.len())?;
        let compiling = COMPILE_TIME_PER_KIB * (component.len() >> 10) as u32;
        let component = self.upload(PLUGIN_NAMESPACE, &plugin_record(name), component).await?;
        let deploy = Admin::Deploy { name: name.into(), component, settings };
        let deployed = self.with_timeout(self.timeout + compiling).administer(deploy).await;
        // A core that has only version 0.1 names the interface that it lacks, and not the remedy.
        deployed.map_err(|error| match error.message().contains("@0.2.0") {
            true => error.context(
                "the plugin is built for version 0.2 of the contract; upgrade a core that lacks it",
            ),
            false => error,
        })
    }

    /// Those that the grant allows calling, by name.
    pub async fn plugins(&self) -> Result<Vec<Plugin>> {
        self.send(requests::Plugins).await
    }

    /// By name, for the plugins that have run on this node since it started.
    pub async fn plugin_usage(&self) -> Result<BTreeMap<String, Usage>> {
        self.send(requests::PluginRequest(PluginRequest::Usage)).await?.into_usage()
    }

    /// What a plugin has logged on this node later than `after`, and why its calls failed.
    pub async fn plugin_logs(&self, name: &str, after: Option<Timestamp>) -> Result<Vec<LogLine>> {
        let plugin_request = PluginRequest::Logs { plugin: name.into(), after };
        self.send(requests::PluginRequest(plugin_request)).await?.into_logs()
    }

    /// Brings back the version before this one, with the settings that it had.
    pub async fn roll_back_plugin(&self, name: &str) -> Result<Position> {
        self.administer(Admin::RollBackPlugin { name: name.into() }).await
    }

    /// Refused while the plugin is a namespace's policy.
    pub async fn remove_plugin(&self, name: &str) -> Result<Position> {
        self.administer(Admin::RemovePlugin { name: name.into() }).await
    }

    /// Makes any change to the catalog, for the command and the Python package.
    #[doc(hidden)]
    pub async fn administer(&self, change: Admin) -> Result<Position> {
        let request =
            requests::Admin { change: Box::new(change), request: self.new_request_id().await? };
        self.send(request).await
    }
}
