//! Named arguments, read as the options that [`foreshore_json::options`] declares.
//!
//! A package asks [`option_kinds`] what each name takes, and passes its value as bytes.

use std::borrow::Cow;
use std::collections::BTreeMap;

use foreshore::Result;
use foreshore_json::options::{
    AggregateOptions, Background, Buffered, CallOptions, DelayOptions, DeleteOptions, Description,
    EventOptions, Freshness, GrantFields, Independent, IndexOptions, InviteOptions, KeyOptions,
    Kind, ManageOption, MemberListOptions, NamespaceOptions, Options, OrderOptions, OverlapOption,
    Params, PatchOptions, PutOptions, RuleOptions, ScanOptions, SearchOptions, SelectOptions,
    SharedGrantOption, SinkOptions, Source, TokenOptions, WatchOptions, WriteOptions,
};

#[derive(Clone, Copy)]
pub enum Language {
    Python,
    JavaScript,
}

pub struct Keywords {
    pub language: Language,
    pub given: Vec<(String, Vec<u8>)>,
}

impl Keywords {
    fn into_params(self, renames: Renames) -> Params {
        let given = self.given.into_iter().map(|(name, value)| (name, value.into()));
        Params::new(renames.source(self.language), given.collect())
    }
}

pub type Kinds = BTreeMap<Cow<'static, str>, &'static str>;
type Pairs = &'static [(&'static str, &'static str)];

/// The options that a language names differently, as (declared name, its name).
struct Renames {
    python: Pairs,
    javascript: Pairs,
}

const SAME: Renames = in_both(&[]);
/// `from` is a keyword of Python's.
const RANGE: Renames = Renames { python: &[("from", "start"), ("to", "stop")], javascript: &[] };

const fn in_both(pairs: Pairs) -> Renames {
    Renames { python: pairs, javascript: pairs }
}

impl Renames {
    fn source(self, language: Language) -> Source {
        match language {
            Language::Python => Source::Python(self.python),
            Language::JavaScript => Source::JavaScript(self.javascript),
        }
    }
}

/// Each method's option groups, and its renames.
macro_rules! methods {
    ($($method:ident: $options:ty, $renames:expr;)*) => {
        $(pub fn $method(keywords: Keywords) -> Result<$options> {
            keywords.into_params($renames).finish()
        })*

        /// For each method, the kind of value that each keyword takes.
        pub fn option_kinds(language: Language) -> BTreeMap<&'static str, Kinds> {
            let mut all = BTreeMap::new();
            $(all.insert(
                stringify!($method),
                kinds(<$options>::describe(), $renames.source(language)),
            );)*
            all
        }
    };
}

methods! {
    scan: (SelectOptions, OrderOptions, ScanOptions), RANGE;
    plan: (SelectOptions, OrderOptions, ScanOptions), RANGE;
    aggregate: (SelectOptions, ScanOptions, AggregateOptions), RANGE;
    events: EventOptions, SAME;
    search: SearchOptions, SAME;
    watch: WatchOptions, in_both(&[("from", "after")]);
    write: (WriteOptions, Background, Buffered, Independent), SAME;
    put: PutOptions, SAME;
    patch: PatchOptions, SAME;
    delete: DeleteOptions, RANGE;
    call: CallOptions, SAME;
    delay: DelayOptions, in_both(&[("delay", "after")]);
    reading: Freshness, in_both(&[("read", "level")]);
    create_namespace: (NamespaceOptions, RuleOptions), SAME;
    alter_namespace: RuleOptions, SAME;
    create_index: IndexOptions, SAME;
    create_sink: SinkOptions, SAME;
    invite: (GrantFields, SharedGrantOption, InviteOptions), SAME;
    create_token: (GrantFields, SharedGrantOption, TokenOptions, ManageOption), SAME;
    replace_token: (TokenOptions, OverlapOption), SAME;
    members: MemberListOptions, SAME;
    set_grant: (GrantFields, SharedGrantOption), SAME;
    add_issuer: (KeyOptions, GrantFields), SAME;
    set_shared_grant: GrantFields, SAME;
}

fn kinds(options: Vec<Description>, source: Source) -> Kinds {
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
    let mut kinds = Kinds::new();
    for option in options {
        kinds.insert(source.name(option.name), name(option.kind));
    }
    kinds
}
