//! Tickets, tokens, grants and revocation. A change takes a token that manages.

use foreshore_json::options::{
    GrantFields, InviteOptions, OverlapOption, SharedGrantOption, TokenOptions,
};
use foreshore_json::reports;
use foreshore_model::admin::Admin;
use foreshore_model::{Role, SharedGrant};
use foreshore_net::Token;
use foreshore_protocol::requests;
use serde_json::json;

use crate::administration::{administer, change_named, optional_settings, settings};
use crate::failure::HttpResult;
use crate::request::ApiRequest;

pub(crate) type MemberGrantFields = (GrantFields, SharedGrantOption);
pub(crate) type InviteFields = (MemberGrantFields, InviteOptions);
pub(crate) type TokenFields = (MemberGrantFields, TokenOptions);
pub(crate) type ReplaceFields = (TokenOptions, OverlapOption);

pub(crate) async fn invite(mut http: ApiRequest, (): ()) -> HttpResult {
    let mut fields = settings(&mut http).await?;
    let role: Role = fields.required("role")?;
    let ((GrantFields(grant), shared), options): InviteFields = fields.finish()?;
    let invite = options.invite(http.path("name"), role, grant, shared.grant)?;
    let ticket = http.send(requests::Invite(invite.into())).await?;
    http.reply(reports::ticket(&ticket)).await
}

pub(crate) async fn create_token(mut http: ApiRequest, (): ()) -> HttpResult {
    let mut fields = settings(&mut http).await?;
    let role = fields.optional("role")?.unwrap_or(Role::Client);
    let ((GrantFields(grant), shared), options): TokenFields = fields.finish()?;
    let new = options.token(http.path("name"), role, grant, shared.grant);
    let token = Token::new(&new.name);
    administer(&mut http, new.change(token.secret_hash())).await?;
    http.reply(reports::token(&token.to_string())).await
}

pub(crate) async fn replace_token(mut http: ApiRequest, (): ()) -> HttpResult {
    let (options, overlap): ReplaceFields = optional_settings(&mut http).await?.finish()?;
    let replace = options.replacement(http.path("name"), overlap);
    let token = Token::new(&replace.name);
    administer(&mut http, replace.change(token.secret_hash())).await?;
    http.reply(reports::token(&token.to_string())).await
}

pub(crate) async fn set_grant(mut http: ApiRequest, (): ()) -> HttpResult {
    let (GrantFields(grant), shared): MemberGrantFields = settings(&mut http).await?.finish()?;
    let shared_grant = shared.grant;
    change_named(http, "name", |member| Admin::SetGrant { member, grant, shared_grant }).await
}

pub(crate) async fn revoke(http: ApiRequest, (): ()) -> HttpResult {
    change_named(http, "name", |member| Admin::Revoke { member }).await
}

pub(crate) async fn shared_grants(mut http: ApiRequest, (): ()) -> HttpResult {
    let (mut all, mut from) = (Vec::new(), Some(String::new()));
    while let Some(first) = from {
        let page = http.send(requests::SharedGrants { from: first }).await?;
        from = SharedGrant::after(&page);
        all.extend(page.iter().map(reports::shared_grant));
    }
    http.reply(json!({"grants": all})).await
}

pub(crate) async fn shared_grant(mut http: ApiRequest, (): ()) -> HttpResult {
    let name = http.path("name");
    let page = http.send(requests::SharedGrants { from: name.clone() }).await?;
    http.reply(reports::shared_grant(&SharedGrant::first_if_named(page, &name)?)).await
}

pub(crate) async fn set_shared_grant(mut http: ApiRequest, (): ()) -> HttpResult {
    let GrantFields(grant) = settings(&mut http).await?.finish()?;
    change_named(http, "name", |name| Admin::SetSharedGrant { name, grant }).await
}

pub(crate) async fn remove_shared_grant(http: ApiRequest, (): ()) -> HttpResult {
    change_named(http, "name", |name| Admin::RemoveSharedGrant { name }).await
}
