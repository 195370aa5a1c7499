//! Who is asking, and what they may do.
//!
//! A certificate only says who its holder is. The grant is looked up in the catalog for every
//! request and at every step of a watch or feed, so changes to it apply to open connections.
//!
//! An edge's catalog covers only the members that it serves. One of those that has no entry is
//! denied. For any other the edge cannot tell, and answers that it is unavailable.

use std::sync::Arc;

use foreshore_model::catalog::{BearerToken, Member, PLUGIN_NAMESPACE};
use foreshore_model::{Error, Grant, Result, Role, cluster, limits};
use foreshore_net::Peer;
use foreshore_protocol::Access;
use foreshore_state::Catalog;

/// The other end of a connection, as TLS has proved it.
#[derive(Clone, Debug)]
pub enum Identity {
    /// The node itself: the application that embeds it, or whoever can read its folder.
    Local,
    Peer(Arc<Peer>),
}

#[derive(Clone, Debug)]
pub struct Caller {
    /// The author. For a forwarded request, its grant is intersected with that of every hop.
    pub member: Arc<Member>,
    /// The author and each hop up to this node. Empty for the node itself.
    pub chain: Vec<String>,
}

impl Identity {
    pub(crate) fn of(peer: Peer, own: &Member) -> Self {
        if peer.key == own.key { Self::Local } else { Self::Peer(Arc::new(peer)) }
    }

    pub(crate) fn name<'a>(&'a self, own: &'a Member) -> &'a str {
        match self {
            Self::Local => &own.name,
            Self::Peer(peer) => &peer.name,
        }
    }

    pub(crate) fn member(&self, own: &Arc<Member>, catalog: &Catalog) -> Result<Arc<Member>> {
        match self {
            Self::Local => Ok(catalog.members.get(&own.name).unwrap_or(own).clone()),
            Self::Peer(peer) => {
                match catalog.member(&peer.name).filter(|member| member.has_key(&peer.key)) {
                    Some(member) => Ok(member.clone()),
                    None if [peer.role, own.role] == [Role::Core; 2] => other_core(peer, catalog),
                    None if catalog.coverage.members.contains(&peer.name, peer.role) => {
                        Err(unknown_peer(peer, own))
                    }
                    None => Err(uncovered(&peer.name, own)),
                }
            }
        }
    }

    /// The caller of a request that names `via` as its author and earlier hops.
    pub fn caller(&self, own: &Arc<Member>, catalog: &Catalog, via: &[String]) -> Result<Caller> {
        let member = self.member(own, catalog)?;
        let chain = match self {
            Self::Local => Vec::new(),
            Self::Peer(peer) => vec![peer.name.clone()],
        };
        let sender = Caller { member, chain };
        if via.is_empty() { Ok(sender) } else { sender.on_behalf_of(via, own, catalog) }
    }
}

impl Caller {
    /// An edge can claim any author, but gains nothing by it: its own grant still bounds the request.
    pub fn on_behalf_of(&self, via: &[String], own: &Member, catalog: &Catalog) -> Result<Self> {
        let Some(author) = via.first() else { return Ok(self.clone()) };
        if !matches!(self.member.role, Role::Edge | Role::Core) {
            return Err(Error::denied("only a node may forward another member's request"));
        }
        limits::RELAY_HOPS.check(via.len() + self.chain.len())?;
        // A refusal repeats the name, and may be kept.
        via.iter().try_for_each(|name| limits::NAME.check(name.len()))?;
        let lookup = |name: &String| named(name, own, catalog);
        let mut member = Member::clone(lookup(author)?);
        for hop in via[1..].iter().map(lookup).chain([Ok(&self.member)]) {
            let hop = hop?;
            member.grant = member.grant.intersection(&hop.grant);
            // Administration never passes through an edge.
            if hop.role != Role::Core && member.role.administers() {
                member.role = Role::Client;
            }
        }
        Ok(Self { member: Arc::new(member), chain: [via, &self.chain].concat() })
    }

    /// The author by a later catalog. A core that has just started may have admitted it by an old one.
    pub fn current_member(&self, own: &Member, catalog: &Catalog) -> Result<Arc<Member>> {
        let Some((sender, via)) = self.chain.split_last() else { return Ok(self.member.clone()) };
        let member = named(sender, own, catalog)?.clone();
        let member = Self { member, chain: Vec::new() }.on_behalf_of(via, own, catalog)?.member;
        if member.key == self.member.key { Ok(member) } else { Err(unknown(&member.name, own)) }
    }

    /// Text that may name anything that the node knows of, such as a problem or the cause of another
    /// member's rejection. It is only for the node itself and for administrators.
    pub fn redact(&self, text: &str) -> String {
        let oversees = self.chain.is_empty() || self.member.role.administers();
        if oversees { text } else { "the cause is shown only to whoever runs the node" }.into()
    }

    /// Applies a request's access rule. `sender` is the other end of the connection.
    pub(crate) fn authorise(&self, access: Access<'_>, sender: &Identity) -> Result<()> {
        let Member { role, grant, .. } = &*self.member;
        match access {
            Access::Member => Ok(()),
            Access::WriterOf { ns: PLUGIN_NAMESPACE, .. } => self.check_administers(),
            Access::WriterOf { ns, id } => {
                grant.check_writes_some(ns, id).and_then(|()| grant.check_new_value(ns, id, None))
            }
            Access::CallerOf(call) => call.validate().and_then(|()| grant.check_call(&call.plugin)),
            Access::Edge if *role == Role::Edge => Ok(()),
            Access::Edge => Err(Error::denied("only an edge may send this")),
            Access::Core if *role == Role::Core => Ok(()),
            Access::Core => Err(Error::denied("only a core may send this")),
            Access::Operator if matches!(sender, Identity::Local) => Ok(()),
            Access::Operator | Access::Admin => self.check_administers(),
        }
    }

    pub fn check_administers(&self) -> Result<()> {
        if self.member.role.administers() {
            return Ok(());
        }
        let (name, role) = (&self.member.name, self.member.role);
        Err(Error::denied(format!(
            "this takes an administrator at a core, and {name:?} has role {role}; \
             use the core's folder or an admin's profile"
        )))
    }
}

/// A core that is behind may not have heard of the one that is to bring it up to date.
fn other_core(peer: &Peer, catalog: &Catalog) -> Result<Arc<Member>> {
    if catalog.cluster.retired_cores.contains(&peer.key) {
        return Err(cluster::core_removed_error());
    }
    let Peer { name, role, key } = peer.clone();
    Ok(Arc::new(Member::new(name, role, Grant::everything(), key)))
}

fn named<'a>(name: &str, own: &Member, catalog: &'a Catalog) -> Result<&'a Arc<Member>> {
    catalog.member(name).ok_or_else(|| match catalog.coverage.members.contains_name(name) {
        true => unknown(name, own),
        false => uncovered(name, own),
    })
}

/// How the node `own` refuses one that it knows it may not serve.
pub(crate) fn unknown(name: &str, own: &Member) -> Error {
    Error::denied(match own.role {
        Role::Core => {
            format!(
                "{name:?} is not a member any more: it was revoked, or it lapsed; ask for a new ticket"
            )
        }
        _ => format!(
            "edge {:?} does not serve {name:?}: it was revoked, or their grants share nothing",
            own.name
        ),
    })
}

/// It does not say whether the name is a member's, since anyone can make up a token with any name.
fn unknown_peer(Peer { name, key, .. }: &Peer, own: &Member) -> Error {
    if !key.starts_with(BearerToken::KEY_PREFIX) {
        return unknown(name, own);
    }
    let other =
        if own.role == Role::Core { "" } else { ", or its grant and this edge's share nothing" };
    Error::denied(format!("this token of {name:?} was revoked or replaced{other}"))
}

fn uncovered(name: &str, own: &Member) -> Error {
    Error::unavailable(format!(
        "edge {:?} has yet to learn of {name:?}, and can do so only while it is up to date with the \
         core; `edge --serve` names members in advance",
        own.name
    ))
}
