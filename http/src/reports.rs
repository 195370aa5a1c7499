//! How the node, its catalog and its cluster stand.

use foreshore_json::{reports, results};
use foreshore_model::plugin::{Finding, Inquiry};
use foreshore_model::{ErrorKind, Result};
use foreshore_protocol::requests;
use serde_json::json;

use crate::exchange::Exchange;
use crate::failure::Answer;
use crate::reads::open_list;

/// For a part of an answer that is only for administrators.
fn if_allowed<T>(part: Result<T>) -> Result<Option<T>> {
    match part {
        Err(error) if error.kind() == ErrorKind::Denied => Ok(None),
        part => part.map(Some),
    }
}

pub(crate) async fn status(mut exchange: Exchange) -> Answer {
    let status = exchange.send(requests::Status).await?;
    let disk = if_allowed(exchange.send(requests::Disk).await)?;
    exchange.reply(reports::status(&status, disk.as_ref())).await
}

pub(crate) async fn sync(mut exchange: Exchange) -> Answer {
    let position = exchange.send(requests::Sync).await?;
    let rejected = exchange.send(requests::Status).await?.rejected;
    exchange.reply(json!({"position": position, "rejected": rejected})).await
}

pub(crate) async fn namespaces(mut exchange: Exchange) -> Answer {
    let all = exchange.send(requests::Namespaces).await?;
    exchange.reply(json!({"namespaces": Vec::from_iter(all.iter().map(reports::namespace))})).await
}

pub(crate) async fn indexes(mut exchange: Exchange) -> Answer {
    let all = exchange.send(requests::Indexes).await?;
    exchange.reply(json!({"indexes": Vec::from_iter(all.iter().map(reports::index))})).await
}

pub(crate) async fn plugins(mut exchange: Exchange) -> Answer {
    let all = exchange.send(requests::Plugins).await?;
    let inquiry = requests::Inquiry(Inquiry::Usage);
    let usage = if_allowed(exchange.send(inquiry).await.and_then(Finding::into_usage))?;
    let plugins = all.iter().map(|plugin| {
        let own = usage.as_ref().map(|all| all.get(&plugin.name).copied().unwrap_or_default());
        reports::plugin(plugin, own)
    });
    exchange.reply(json!({"plugins": Vec::from_iter(plugins)})).await
}

pub(crate) async fn members(mut exchange: Exchange) -> Answer {
    let all = exchange.send(requests::Members).await?;
    exchange.reply(json!({"members": Vec::from_iter(all.iter().map(reports::member))})).await
}

pub(crate) async fn cores(mut exchange: Exchange) -> Answer {
    let all = exchange.send(requests::Cores).await?;
    exchange.reply(json!({"cores": all})).await
}

pub(crate) async fn outbox(mut exchange: Exchange) -> Answer {
    let rejected = exchange.params.switch("rejected")?;
    let request = requests::Outbox { rejected, after: exchange.params.get("after")?.unwrap_or(0) };
    let page = exchange.send(request).await?;
    let mut object = open_list("entries", &page, |out, it| out.extend(results::outbox_entry(it)));
    object.push(b'}');
    exchange.reply_with_json(object).await
}
