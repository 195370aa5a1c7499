//! The settings of namespaces, indexes, sinks and members.

use std::time::Duration;

use foreshore_model::admin::{Admin, Invite, NewNamespace};
#[cfg(feature = "flags")]
use foreshore_model::units::parse_duration;
use foreshore_model::{
    Error, Format, Grant, Metric, Mode, NewSink, Order, Result, Role, Rule, Scope, TextIndex,
    VectorIndex,
};

#[cfg(feature = "flags")]
use super::params::{FORMATS, MODES, one_of};
use super::params::{Lifetime, SchemaText, Size, TextFields};

const LAPSE_AFTER: Duration = Duration::from_hours(1);

options! {
    pub struct NamespaceOptions {
        /// Who stamps writes: the core (serial), or the writer, so that edges can write offline
        #[arg(default_value = "serial", value_parser = one_of::<Mode>(MODES))]
        mode: Option<Mode>,
        /// What the values are
        #[arg(default_value = "json", value_parser = one_of::<Format>(FORMATS))]
        format: Option<Format>,
    }

    pub struct RuleOptions {
        /// The lifetime of items written without one, or `none`
        #[arg(value_name = "DURATION")]
        ttl: Option<Lifetime>,
        /// Refuse timestamps further ahead of the core's clock than this [at first: 1m]
        #[arg(value_name = "DURATION", value_parser = parse_duration)]
        max_future: Option<Duration>,
        /// Refuse timestamps older than this, or `none`
        #[arg(value_name = "DURATION")]
        accept_window: Option<Lifetime>,
        /// Forget deletes after this long, and so refuse older writes, or `none`
        #[arg(value_name = "DURATION")]
        purge_after: Option<Lifetime>,
        /// Free events once they are this old, and refuse older writes, or `none`
        #[arg(value_name = "DURATION")]
        retention: Option<Lifetime>,
        /// Refuse writes that bring no timestamp; =false lifts it
        #[arg(value_name = "BOOL", num_args = 0..=1, require_equals = true,
              default_missing_value = "true", hide_possible_values = true)]
        require_timestamp: Option<bool>,
        /// The plugin that decides which items to keep, or `none`; `compact --dry-run` tries one first
        #[arg(value_name = "PLUGIN")]
        policy: Option<String>,
        /// The JSON Schema that later values must fit, or `none`; `ns check` tries one first
        #[arg(value_name = "JSON|@FILE")]
        schema: Option<SchemaText>,
        /// The function that may refuse a write, or `none`; without FUNCTION, it is `validate`
        #[arg(value_name = "PLUGIN[:FUNCTION]")]
        validator: Option<String>,
    }

    pub struct IndexOptions {
        /// The fields to index, named as in a filter; to mix directions, "a, b desc"
        #[arg(value_name = "PATH[,PATH]...")]
        field: Option<Order> [not dim, metric, unquantised],
        /// The fields whose words to index, for searches by keyword
        #[arg(value_name = "PATH[,PATH]...")]
        text: Option<TextFields> [not field, dim, metric, unquantised],
        /// Stem words as this language does, such as english [default: none]
        #[arg(value_name = "LANG")]
        language: Option<String> [not field, dim, metric, unquantised],
        /// How many components each vector has
        #[arg(value_name = "N", required_unless_present_any = ["field", "text"])]
        dim: Option<u32>,
        /// What distance means
        #[arg(value_name = "cosine|dot|l2|plugin:NAME", required_unless_present_any = ["field", "text"])]
        metric: Option<Metric>,
        /// Search by exact vectors alone, with no 8-bit codes
        unquantised: bool,
    }

    pub struct SinkOptions {
        /// Set a message aside after this many failures, and let later ones overtake it [default: wait]
        #[arg(value_name = "N")]
        attempts: Option<u32>,
        /// With this much in dead letters, wait for the endpoint instead [default: 64MiB]
        #[arg(value_name = "SIZE")]
        dead_limit: Option<Size>,
        /// Allow plain http to another machine
        allow_http: bool,
    }

    // A deployed plugin takes these. A member also takes the next two groups.
    pub struct AccessOptions {
        /// May read NS; NS/ID, which is that record and all under ID/; 'NS/PREFIX*'; or '*' for every
        /// namespace; repeatable
        #[arg(value_name = "SCOPE")]
        read: Vec<Scope>,
        /// May write this scope, which does not imply reading it; repeatable
        #[arg(value_name = "SCOPE")]
        write: Vec<Scope>,
    }

    pub struct Callable {
        /// May call this plugin's functions, or '*' for every plugin; repeatable
        #[arg(value_name = "PLUGIN")]
        call: Vec<String>,
    }

    pub struct SharedGrantOption {
        /// Has this shared grant, from `grant set`, as well as what it is given here
        #[arg(value_name = "NAME")]
        grant: Option<String>,
    }

    pub struct InviteOptions {
        /// How long the ticket can be redeemed [default: 1d]
        #[arg(value_name = "DURATION", value_parser = parse_duration)]
        expires: Option<Duration>,
        /// How many may join with it; several are named NAME-1, NAME-2 and so on
        #[arg(value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..))]
        uses: Option<u32>,
        /// Its members are removed once they have been away for a while, and never queue writes
        ephemeral: bool,
        /// How long an ephemeral member may be away [default: 1h]
        #[arg(value_name = "DURATION", value_parser = parse_duration, requires = "ephemeral")]
        lapse_after: Option<Duration>,
    }
}

impl NamespaceOptions {
    pub fn namespace(self, name: String, rules: RuleOptions) -> NewNamespace {
        let (mode, format) = (self.mode.unwrap_or_default(), self.format.unwrap_or_default());
        NewNamespace { name, mode, format, rules: rules.rules() }
    }
}

impl RuleOptions {
    pub fn rules(self) -> Vec<Rule> {
        let rules = [
            self.ttl.map(|ttl| Rule::Ttl(ttl.0)),
            self.max_future.map(Rule::MaxFuture),
            self.accept_window.map(|window| Rule::AcceptWindow(window.0)),
            self.purge_after.map(|age| Rule::PurgeAfter(age.0)),
            self.retention.map(|age| Rule::Retention(age.0)),
            self.require_timestamp.map(Rule::RequireTimestamp),
            self.policy.map(|name| Rule::Policy(Some(name).filter(|name| name != "none"))),
            self.schema.map(|text| Rule::Schema(text.schema())),
            self.validator.map(|name| Rule::Validator(Some(name).filter(|name| name != "none"))),
        ];
        rules.into_iter().flatten().collect()
    }
}

impl IndexOptions {
    pub fn create(self, ns: String, name: String) -> Result<Admin> {
        if let Some(TextFields(fields)) = self.text {
            let mut index = TextIndex::new(name, fields);
            index.language = self.language;
            return index.validate().map(|()| Admin::CreateTextIndex { ns, index });
        }
        match (self.field, self.dim.zip(self.metric)) {
            (Some(field), _) => Ok(Admin::CreateFieldIndex { ns, name, field }),
            (None, Some((dim, metric))) => {
                let index = VectorIndex::new(name, dim, metric);
                let index = if self.unquantised { index.unquantised() } else { index };
                index.validate().map(|()| Admin::CreateVectorIndex { ns, index })
            }
            _ => Err(Error::invalid("an index takes a field, a text, or else a dim and a metric")),
        }
    }
}

impl SinkOptions {
    pub fn apply(self, mut sink: NewSink) -> NewSink {
        sink.attempts = self.attempts.unwrap_or(sink.attempts);
        sink.dead_limit = self.dead_limit.map_or(sink.dead_limit, |limit| limit.0);
        sink.allow_http = self.allow_http;
        sink
    }
}

impl AccessOptions {
    pub fn grant(self, Callable { call }: Callable) -> Grant {
        let (read, write) = (self.read.into(), self.write.into());
        Grant { read, write, call: call.into_iter().collect(), ..Grant::default() }
    }
}

impl InviteOptions {
    pub fn invite(
        self,
        name: String,
        role: Role,
        grant: Grant,
        shared_grant: Option<String>,
    ) -> Result<Invite> {
        if self.lapse_after.is_some() && !self.ephemeral {
            return Err(Error::invalid("lapse_after is only for an ephemeral member"));
        }
        let invite = Invite::new(name, role, grant);
        Ok(Invite {
            shared_grant,
            expires: self.expires.unwrap_or(invite.expires),
            uses: self.uses.unwrap_or(invite.uses),
            lapses_after: self.ephemeral.then(|| self.lapse_after.unwrap_or(LAPSE_AFTER)),
            ..invite
        })
    }
}
