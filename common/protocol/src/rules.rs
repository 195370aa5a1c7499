//! What every request must declare about itself. No rule has a default.

#[derive(Clone, Copy, Debug)]
pub struct Rules<'a> {
    pub access: Access<'a>,
    pub retry: Retry,
    pub route: Route,
    pub stream: Stream,
    pub kind: RequestKind,
    /// The memory to set aside before making the reply, so that few large ones are made at a time.
    pub reply_bytes: usize,
}

impl Rules<'_> {
    /// Whether an edge passes the request on to its upstream. Administration never passes an edge.
    pub fn passes_through_edges(&self) -> bool {
        matches!(self.route, Route::Core | Route::Leader | Route::ConfirmedLeader)
            && !matches!(self.access, Access::Admin | Access::Core)
    }
}

/// Who may send a request. The server checks this before the handler runs. A watch, a snapshot
/// and a feed check their caller themselves, again at every step.
#[derive(Clone, Copy, Debug)]
pub enum Access<'a> {
    /// Any member. The handler holds what it reads or writes to the member's grant.
    Member,
    /// A member that may write this record. Only an administrator may write a plugin's component.
    WriterOf {
        ns: &'a str,
        id: &'a str,
    },
    /// A member that may call the plugin.
    CallerOf(&'a foreshore_model::Call),
    /// An edge, be it a member's or a user's.
    Edge,
    /// An edge that is a member, and so may serve others.
    Relay,
    /// Such an edge, or a core.
    Node,
    /// Whoever has the node's folder, or an administrator.
    Operator,
    Admin,
    Core,
}

/// What may be done when a request has been sent and no reply has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// It changes no data, so it is simply sent again.
    Harmless,
    /// It may have changed data, and a repeat changes nothing more.
    Idempotent,
    /// It may have changed data, and a repeat could do so again.
    Never,
}

impl Retry {
    /// For a request that the node recognises by its id, if it has one.
    pub fn by_id<T>(id: Option<&T>) -> Self {
        if id.is_some() { Self::Idempotent } else { Self::Never }
    }
}

/// Which node answers a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The node that receives it, if it holds the data and is fresh enough, or else its upstream.
    Replica,
    /// The node that receives it, of either kind.
    Receiver,
    /// The edge that receives it. A core refuses it.
    Edge,
    /// The first core that it reaches.
    Core,
    /// The leader, whose sequencer decides it.
    Leader,
    /// The leader, once a majority has confirmed that it still leads. It is for a request that may
    /// be answered from the leader's view alone, which is stale on a new or a deposed leader.
    ConfirmedLeader,
}

/// How a request travels on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// Pipelined with other small requests.
    Shared,
    /// It or its reply is large or can wait, so it keeps out of the way of small requests.
    Bulk,
    /// It takes over a stream, and has many replies.
    Own,
}

/// The label under which a request is timed and its errors are counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RequestKind {
    Get,
    Scan,
    Search,
    Write,
    Call,
    /// A part of an edge's outbox.
    Delivery,
    /// Has only errors: the operations that were answered as buffered, and then lost.
    Buffered,
    Other,
}

impl RequestKind {
    pub const ALL: [Self; 8] = [
        Self::Get,
        Self::Scan,
        Self::Search,
        Self::Write,
        Self::Call,
        Self::Delivery,
        Self::Buffered,
        Self::Other,
    ];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}
