//! Reports on the node, its catalog and its cluster.

use foreshore_json::options::MemberListOptions;
use foreshore_json::{parameters, reports, results};
use foreshore_model::item_json::write_field;
use foreshore_model::plugin::{PluginReply, PluginRequest};
use foreshore_model::{ErrorKind, MemberOrder, MemberPage, Result};
use foreshore_net::ClusterUrl;
use foreshore_protocol::requests;
use serde_json::json;

use crate::failure::HttpResult;
use crate::reads::open_list;
use crate::request::ApiRequest;

/// For a part of an answer that is only for administrators.
fn if_allowed<T>(part: Result<T>) -> Result<Option<T>> {
    match part {
        Err(error) if error.kind() == ErrorKind::Denied => Ok(None),
        part => part.map(Some),
    }
}

pub(crate) async fn status(mut http: ApiRequest, (): ()) -> HttpResult {
    let status = http.send(requests::Status).await?;
    let disk = if_allowed(http.send(requests::Disk).await)?;
    http.reply(reports::status(&status, disk.as_ref())).await
}

pub(crate) async fn sync(mut http: ApiRequest, (): ()) -> HttpResult {
    let position = http.send(requests::Sync).await?;
    let rejected = http.send(requests::Status).await?.rejected;
    http.reply(json!({"position": position, "rejected": rejected})).await
}

pub(crate) async fn namespaces(mut http: ApiRequest, (): ()) -> HttpResult {
    let all = http.send(requests::Namespaces).await?;
    http.reply(json!({"namespaces": Vec::from_iter(all.iter().map(reports::namespace))})).await
}

pub(crate) async fn namespace(mut http: ApiRequest, (): ()) -> HttpResult {
    let request = requests::Namespace(http.path("ns"));
    let namespace = http.send(request).await?;
    http.reply(reports::namespace(&namespace)).await
}

pub(crate) async fn indexes(mut http: ApiRequest, (): ()) -> HttpResult {
    let all = http.send(requests::Indexes).await?;
    http.reply(json!({"indexes": Vec::from_iter(all.iter().map(reports::index))})).await
}

pub(crate) async fn plugins(mut http: ApiRequest, (): ()) -> HttpResult {
    let all = http.send(requests::Plugins).await?;
    let plugin_request = requests::PluginRequest(PluginRequest::Usage);
    let usage = if_allowed(http.send(plugin_request).await.and_then(PluginReply::into_usage))?;
    let plugins = all.iter().map(|plugin| {
        let own = usage.as_ref().map(|all| all.get(&plugin.name).copied().unwrap_or_default());
        reports::plugin(plugin, own)
    });
    http.reply(json!({"plugins": Vec::from_iter(plugins)})).await
}

pub(crate) async fn members(mut http: ApiRequest, options: MemberListOptions) -> HttpResult {
    let (mut all, mut rest) = (MemberPage::default(), Some(options.query(MemberOrder::Name)));
    while let Some(query) = rest {
        rest = all.append(http.send(requests::ListMembers(query.clone().into())).await?, query);
    }
    let mut object = open_list("members", &all.members, |out, it| {
        out.extend(reports::member(it).to_string().into_bytes());
    });
    write_field(&mut object, "next", &all.next.map(|token| token.to_string()));
    object.push(b'}');
    http.reply_with_json(object).await
}

pub(crate) async fn cores(mut http: ApiRequest, (): ()) -> HttpResult {
    let all = http.send(requests::Cores).await?;
    http.reply(json!({"cores": all})).await
}

pub(crate) async fn cluster_url(mut http: ApiRequest, (): ()) -> HttpResult {
    let addresses =
        http.send(requests::Cores).await?.into_iter().map(|core| core.address).collect();
    let service = &http.connection.port.service;
    let url = ClusterUrl::new(addresses, service.core_urls(), service.cluster())?;
    http.reply(json!({"url": url.to_string()})).await
}

parameters! {
    pub(crate) struct OutboxOptions {
        /// The entries that the core refused, instead
        rejected: bool,
        /// Only those after the one with this number
        after: Option<u64>,
    }
}

pub(crate) async fn outbox(mut http: ApiRequest, options: OutboxOptions) -> HttpResult {
    let request =
        requests::Outbox { rejected: options.rejected, after: options.after.unwrap_or(0) };
    let page = http.send(request).await?;
    let mut object = open_list("entries", &page, |out, it| out.extend(results::outbox_entry(it)));
    object.push(b'}');
    http.reply_with_json(object).await
}
