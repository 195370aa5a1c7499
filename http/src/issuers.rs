//! Identity providers, and shutting out their users. A change takes a token that manages.

use foreshore_json::options::{GrantFields, KeyOptions};
use foreshore_json::reports;
use foreshore_model::admin::Admin;
use foreshore_model::user::{self, NewIssuer};
use foreshore_protocol::requests;
use serde_json::json;

use crate::administration::{administer, change_named, settings};
use crate::failure::HttpResult;
use crate::request::ApiRequest;

pub(crate) type IssuerFields = (KeyOptions, GrantFields);

pub(crate) async fn list(mut http: ApiRequest, (): ()) -> HttpResult {
    let all = http.send(requests::Issuers).await?;
    http.reply(json!({"issuers": Vec::from_iter(all.iter().map(reports::issuer))})).await
}

pub(crate) async fn add(mut http: ApiRequest, (): ()) -> HttpResult {
    let mut fields = settings(&mut http).await?;
    let issuer: String = fields.required("issuer")?;
    let audience: String = fields.required("audience")?;
    let (keys, GrantFields(grant)): IssuerFields = fields.finish()?;
    change_named(http, "name", |name| {
        let issuer = keys.apply(NewIssuer::new(name, issuer, audience, grant));
        Admin::AddIssuer { issuer, keys: Vec::new() }
    })
    .await
}

pub(crate) async fn remove(http: ApiRequest, (): ()) -> HttpResult {
    change_named(http, "name", |name| Admin::RemoveIssuer { name }).await
}

pub(crate) async fn revoke_user(http: ApiRequest, (): ()) -> HttpResult {
    change_user(http, |issuer, subject| Admin::RevokeUser { issuer, subject }).await
}

pub(crate) async fn reinstate_user(http: ApiRequest, (): ()) -> HttpResult {
    change_user(http, |issuer, subject| Admin::ReinstateUser { issuer, subject }).await
}

async fn change_user(mut http: ApiRequest, change: fn(String, String) -> Admin) -> HttpResult {
    let (issuer, subject) = (http.path("name"), http.path("subject"));
    let name = user::name(&issuer, &subject);
    let position = administer(&mut http, change(issuer, subject)).await?;
    http.reply(reports::changed(&name, position)).await
}
