//! Keyword arguments, read as the options that [`foreshore_json::options`] declares.
//!
//! The Python half asks [`option_kinds`] what each keyword takes, and passes its value as bytes.

use std::collections::HashMap;

use foreshore_json::options::{
    AggregateOptions, Background, Buffered, CallOptions, DelayOptions, DeleteOptions, EventOptions,
    Freshness, GrantFields, Independent, IndexOptions, InviteOptions, KeyOptions, Kind,
    ManageOption, MemberListOptions, NamespaceOptions, Options, OrderOptions, OverlapOption,
    Params, PatchOptions, PutOptions, RuleOptions, ScanOptions, SearchOptions, SelectOptions,
    SharedGrantOption, SinkOptions, Source, TokenOptions, WatchOptions, WriteOptions,
};
use pyo3::prelude::*;

use crate::errors::raised;

pub type Keywords = Vec<(String, Vec<u8>)>;
type Kinds = HashMap<&'static str, &'static str>;

/// Each method's option groups, and the options that Python names differently.
macro_rules! methods {
    ($($method:ident: $options:ty, [$($declared:ident as $python:ident),*];)*) => {
        $(pub fn $method(given: Keywords) -> PyResult<$options> {
            let source = Source::Python(&[$((stringify!($declared), stringify!($python))),*]);
            let given = given.into_iter().map(|(name, value)| (name, value.into())).collect();
            Params::new(source, given).finish().map_err(raised)
        })*

        /// For each method, the kind of value that each keyword takes.
        #[pyfunction]
        pub fn option_kinds() -> HashMap<&'static str, Kinds> {
            HashMap::from([$((
                stringify!($method),
                kinds::<$options>(Source::Python(&[$((stringify!($declared), stringify!($python))),*])),
            )),*])
        }
    };
}

methods! {
    scan: (SelectOptions, OrderOptions, ScanOptions), [from as start, to as stop];
    aggregate: (SelectOptions, ScanOptions, AggregateOptions), [from as start, to as stop];
    events: EventOptions, [];
    search: SearchOptions, [];
    watch: WatchOptions, [from as after];
    write: (WriteOptions, Background, Buffered, Independent), [];
    put: PutOptions, [];
    patch: PatchOptions, [];
    delete: DeleteOptions, [from as start, to as stop];
    call: CallOptions, [];
    delay: DelayOptions, [delay as after];
    reading: Freshness, [read as level];
    create_namespace: (NamespaceOptions, RuleOptions), [];
    alter_namespace: RuleOptions, [];
    create_index: IndexOptions, [];
    create_sink: SinkOptions, [];
    invite: (GrantFields, SharedGrantOption, InviteOptions), [];
    create_token: (GrantFields, SharedGrantOption, TokenOptions, ManageOption), [];
    replace_token: (TokenOptions, OverlapOption), [];
    members: MemberListOptions, [];
    set_grant: (GrantFields, SharedGrantOption), [];
    add_issuer: (KeyOptions, GrantFields), [];
    set_shared_grant: GrantFields, [];
}

fn kinds<O: Options>(source: Source) -> Kinds {
    let name = |kind| match kind {
        Kind::Switch => "switch",
        Kind::Integer => "integer",
        Kind::Text | Kind::OneOf(_) => "text",
        Kind::Size => "size",
        Kind::Texts => "texts",
        Kind::Fields => "fields",
        Kind::Key | Kind::Keys => "key",
        Kind::Time => "time",
        Kind::Duration => "duration",
        Kind::Object => "object",
        Kind::Pairs => "pairs",
    };
    O::describe().into_iter().map(|option| (source.name(option.name), name(option.kind))).collect()
}
