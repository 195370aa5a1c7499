//! Writes and calls for a later time.

use foreshore_json::{parameters, results};
use foreshore_model::item_json::write_field;
use foreshore_model::{Delay, PageToken, RequestId, Task};
use foreshore_protocol::requests;
use serde_json::json;

use crate::failure::HttpResult;
use crate::reads::open_list;
use crate::request::ApiRequest;

parameters! {
    pub(crate) struct ListOptions {
        /// The tasks that failed when they ran, instead
        failed: bool,
        /// The `next` of the page before
        resume: Option<PageToken>,
    }

    pub(crate) struct CancelOptions {
        /// Names the request, so that a repeat takes no effect
        request_id: Option<String>,
    }
}

pub(crate) async fn schedule(mut http: ApiRequest, task: Task, delay: Delay) -> HttpResult {
    task.validate()?;
    let scheduled = http.send(requests::Delay { task: task.into(), delay }).await?;
    http.reply(results::scheduled(&scheduled)).await
}

pub(crate) async fn list(
    mut http: ApiRequest,
    ListOptions { failed, resume }: ListOptions,
) -> HttpResult {
    let page = http.send(requests::Delayed { failed, resume }).await?;
    let mut object = open_list("tasks", &page.tasks, |out, it| out.extend(results::delayed(it)));
    write_field(&mut object, "next", &page.next.map(|token| token.to_string()));
    object.push(b'}');
    http.reply_with_json(object).await
}

pub(crate) async fn cancel(mut http: ApiRequest, options: CancelOptions) -> HttpResult {
    let request = http.request_id(options.request_id.map(RequestId::Named))?;
    let id = http.path("task").parse()?;
    let parts = http.send(requests::CancelDelayed { id, request }).await?;
    http.reply(json!({"cancelled": parts})).await
}
