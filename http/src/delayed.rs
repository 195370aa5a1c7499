//! Writes and calls for a later time.

use foreshore_json::results;
use foreshore_model::item_json::write_field;
use foreshore_model::{Delay, Task};
use foreshore_protocol::requests;
use serde_json::json;

use crate::exchange::Exchange;
use crate::failure::Answer;
use crate::reads::open_list;

pub(crate) async fn keep(mut exchange: Exchange, task: Task, delay: Delay) -> Answer {
    task.validate()?;
    let kept = exchange.send(requests::Delay { task: task.into(), delay }).await?;
    exchange.reply(results::scheduled(&kept)).await
}

pub(crate) async fn list(mut exchange: Exchange) -> Answer {
    let request = requests::Delayed {
        failed: exchange.params.switch("failed")?,
        resume: exchange.params.get("resume")?,
    };
    let page = exchange.send(request).await?;
    let mut object = open_list("tasks", &page.tasks, |out, it| out.extend(results::delayed(it)));
    write_field(&mut object, "next", &page.next.map(|token| token.to_string()));
    object.push(b'}');
    exchange.reply_with_json(object).await
}

pub(crate) async fn cancel(mut exchange: Exchange) -> Answer {
    let request = Some(exchange.request_id()?);
    exchange.params.finish()?;
    let id = exchange.path("task").parse()?;
    let parts = exchange.send(requests::CancelDelayed { id, request }).await?;
    exchange.reply(json!({"cancelled": parts})).await
}
