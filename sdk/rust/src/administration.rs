//! The catalog. Anyone may read their share of it; changes take an administrator, at a core.

use bytes::Bytes;
use foreshore_model::admin::{Admin, Invite, NewNamespace};
use foreshore_model::catalog::{PLUGIN_NAMESPACE, Plugin, PluginSettings, plugin_record};
use foreshore_model::plugin::{Finding, Inquiry};
use foreshore_model::{Grant, MemberStatus, Namespace, Position, Result, Rule, limits};
use foreshore_wire::{Reply, Request};

use crate::Db;
use crate::db::payload;

impl Db {
    pub async fn namespace(&self, name: &str) -> Result<Namespace> {
        payload!(self.request(Request::Namespace(name.into())).await?, Reply::Namespace(ns) => ns)
    }

    pub async fn namespaces(&self) -> Result<Vec<Namespace>> {
        payload!(self.request(Request::Namespaces).await?, Reply::Namespaces(all) => all)
    }

    pub async fn create_namespace(&self, new: NewNamespace) -> Result<Position> {
        self.administer(Admin::CreateNamespace(new)).await
    }

    pub async fn alter_namespace(&self, name: &str, rules: Vec<Rule>) -> Result<Position> {
        self.administer(Admin::AlterNamespace { name: name.into(), rules }).await
    }

    /// Takes constant time; the sweeper frees the space afterwards.
    pub async fn drop_namespace(&self, name: &str) -> Result<Position> {
        self.administer(Admin::DropNamespace { name: name.into() }).await
    }

    /// Waits for the sweeper to free all that it can. Returns how many rows of `ns` that freed.
    pub async fn compact(&self, ns: &str) -> Result<u64> {
        payload!(self.request(Request::Inquiry(Inquiry::Compact { ns: ns.into() })).await?, Reply::Finding(Finding::Compacted(rows)) => rows)
    }

    /// Makes a ticket. Whoever holds it can become the member, so keep it as a secret.
    pub async fn invite(&self, invite: Invite) -> Result<String> {
        payload!(self.request(Request::Invite(Box::new(invite))).await?, Reply::Ticket(ticket) => ticket)
    }

    pub async fn members(&self) -> Result<Vec<MemberStatus>> {
        payload!(self.request(Request::Members).await?, Reply::Members(all) => all)
    }

    /// Replaces a member's grant, on its open connections too.
    pub async fn set_grant(&self, member: &str, grant: Grant) -> Result<Position> {
        self.administer(Admin::SetGrant { member: member.into(), grant }).await
    }

    /// Shuts a member out, and voids the tickets made out to its name.
    pub async fn revoke(&self, member: &str) -> Result<Position> {
        self.administer(Admin::Revoke { member: member.into() }).await
    }

    /// Adds a plugin or replaces it. A component that cannot run is refused.
    pub async fn deploy(
        &self,
        name: &str,
        component: Bytes,
        settings: PluginSettings,
    ) -> Result<Position> {
        limits::check_name("plugin", name)?;
        limits::PLUGIN.check(component.len())?;
        let component = self.upload(PLUGIN_NAMESPACE, &plugin_record(name), component).await?;
        self.administer(Admin::Deploy { name: name.into(), component, settings }).await
    }

    pub async fn plugins(&self) -> Result<Vec<Plugin>> {
        payload!(self.request(Request::Plugins).await?, Reply::Plugins(all) => all)
    }

    pub async fn remove_plugin(&self, name: &str) -> Result<Position> {
        self.administer(Admin::RemovePlugin { name: name.into() }).await
    }

    async fn administer(&self, change: Admin) -> Result<Position> {
        let request =
            Request::Admin { change: Box::new(change), request: self.new_request_id().await? };
        payload!(self.request(request).await?, Reply::Position(position) => position)
    }
}
