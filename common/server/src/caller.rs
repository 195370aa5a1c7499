//! Who is asking, and what they may do.
//!
//! A certificate only says who its holder is. The grant is looked up in the catalog for every
//! request and at every step of a watch or feed, so changes to it apply to open connections.
//!
//! An edge's catalog covers only the members that it serves. One of those that has no entry is
//! denied. For any other the edge cannot tell, and answers that it is unavailable.
//!
//! A user has no entry, and is known only by a token. So a node can act for a user only while it has
//! that user's token to pass on.

use std::sync::Arc;

use foreshore_model::catalog::{BearerToken, Member, PLUGIN_NAMESPACE};
use foreshore_model::{Error, Grant, Result, Role, cluster, limits, user};
use foreshore_net::Peer;
use foreshore_protocol::Access;
use foreshore_state::Catalog;

use crate::users::{self, Login};

/// The other end of a connection, as TLS or a token has proved it.
#[derive(Clone, Debug)]
pub enum Identity {
    /// The node itself: the application that embeds it, or whoever can read its folder.
    Local,
    Peer(Arc<Peer>),
    User(Arc<Login>),
    /// A node, for one request that it has forwarded with a user's token.
    Forwarded(Arc<Forwarded>),
}

#[derive(Debug)]
pub struct Forwarded {
    pub sender: Identity,
    pub author: Arc<Login>,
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
            Self::User(login) => login.name(),
            Self::Forwarded(forwarded) => forwarded.sender.name(own),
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
            Self::User(login) => login.member(own, catalog),
            Self::Forwarded(forwarded) => forwarded.sender.member(own, catalog),
        }
    }

    /// The caller of a request that names `via` as its author and earlier hops.
    pub fn caller(&self, own: &Arc<Member>, catalog: &Catalog, via: &[String]) -> Result<Caller> {
        let chain = match self {
            Self::Local => Vec::new(),
            Self::Peer(_) | Self::User(_) => vec![self.name(own).to_owned()],
            Self::Forwarded(forwarded) => {
                let sender = forwarded.sender.caller(own, catalog, &[])?;
                let author = forwarded.author.member(own, catalog)?;
                return sender.acting_for(Some(&*author), via, own, catalog);
            }
        };
        let sender = Caller { member: self.member(own, catalog)?, chain };
        if via.is_empty() { Ok(sender) } else { sender.on_behalf_of(via, own, catalog) }
    }
}

impl Caller {
    /// An edge can claim any member as the author, but gains nothing by it: its own grant still bounds
    /// the request. It can claim no user this way.
    pub fn on_behalf_of(&self, via: &[String], own: &Member, catalog: &Catalog) -> Result<Self> {
        self.acting_for(None, via, own, catalog)
    }

    /// `user` is the one whose token came with the request, if any did.
    fn acting_for(
        &self,
        user: Option<&Member>,
        via: &[String],
        own: &Member,
        catalog: &Catalog,
    ) -> Result<Self> {
        let Some(author) = via.first() else { return Ok(self.clone()) };
        if !self.is_node() {
            return Err(Error::denied("only a node may forward another member's request"));
        }
        limits::RELAY_HOPS.check(via.len() + self.chain.len())?;
        let lookup = |name: &String| named(name, own, catalog);
        let mut member = match user {
            Some(user) if user.name == *author => user.clone(),
            Some(_) => return Err(Error::denied("the token is not that of the request's author")),
            None => Member::clone(lookup(author)?),
        };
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
        let resolve = |user| users::resolve(user, self.member.role, own, catalog);
        let member = match self.member.user.as_ref().map(resolve).transpose()? {
            Some(user) if via.is_empty() => Arc::new(user),
            user => {
                let sender =
                    Self { member: named(sender, own, catalog)?.clone(), chain: Vec::new() };
                sender.acting_for(user.as_ref(), via, own, catalog)?.member
            }
        };
        if member.key == self.member.key { Ok(member) } else { Err(unknown(&member.name, own)) }
    }

    /// Whether the author is a user, and this node is not that user's own edge. Nothing may be kept to
    /// send later for such an author, since the token could expire first.
    pub fn is_remote_user(&self) -> bool {
        self.member.user.is_some() && !self.chain.is_empty()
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
            Access::Relay if *role == Role::Edge && self.is_node() => Ok(()),
            Access::Relay => Err(Error::denied("only an edge that is a member may send this")),
            Access::Node if self.is_node() => Ok(()),
            Access::Node => Err(Error::denied("only a node that is a member may send this")),
            Access::Core if *role == Role::Core => Ok(()),
            Access::Core => Err(Error::denied("only a core may send this")),
            Access::Operator if matches!(sender, Identity::Local) => Ok(()),
            Access::Operator | Access::Admin => self.check_administers(),
        }
    }

    /// Whether it is a core, or an edge that is not a user's.
    fn is_node(&self) -> bool {
        matches!(self.member.role, Role::Edge | Role::Core) && !user::is_name(&self.member.name)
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
    if user::is_name(name) {
        return Err(Error::denied("a node can act for a user only with that user's token"));
    }
    // A refusal repeats the name, and may be kept.
    limits::NAME.check(name.len())?;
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
    let other = if own.role == Role::Core {
        ""
    } else {
        ", or it is only for cores, or its grant and this edge's share nothing"
    };
    Error::denied(format!("this token of {name:?} was revoked or replaced{other}"))
}

fn uncovered(name: &str, own: &Member) -> Error {
    Error::unavailable(format!(
        "edge {:?} has yet to learn of {name:?}, and can do so only while it is up to date with the \
         core; `edge --serve` names members in advance",
        own.name
    ))
}
