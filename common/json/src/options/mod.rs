//! Options, declared once for the command, HTTP, Python and JavaScript.
//!
//! Each field in `requests` and `settings` is a flag of the command (`--keys-only`), a parameter of the HTTP API and of
//! its OpenAPI description (`keys_only`), a keyword argument in Python, and an option in JavaScript
//! (`keysOnly`). Its doc comment is its help. Each group has a method that builds the model's type,
//! so a new option is one field and its use in that method. Those in `members` and `tokens` are the same.
//!
//! The command reads the groups with clap. The others read them from [`Params`].

/// As [`parameters!`](crate::parameters), and each field is also a long flag. `#[arg]` adds what
/// only the command needs.
macro_rules! options {
    ($(
        $(#[$outer:meta])*
        pub struct $name:ident {$(
            $(#[doc = $help:tt])+
            $(#[arg $arg:tt])?
            $field:ident: $type:ty $([not $($other:ident),+])?,
        )*}
    )*) => {
        crate::parameters! {$(
            $(#[$outer])*
            #[cfg_attr(feature = "flags", derive(clap::Args))]
            pub struct $name {$(
                $(#[doc = $help])+
                #[arg(long $($(, conflicts_with = stringify!($other))+)?)]
                $(#[arg $arg])?
                $field: $type $([not $($other),+])?,
            )*}
        )*}
    };
}

mod grants;
mod issuers;
mod members;
mod params;
mod requests;
mod row_filters;
mod settings;
mod tokens;

pub use grants::GrantFields;
pub use issuers::KeyOptions;
pub use members::MemberListOptions;
#[cfg(feature = "flags")]
pub use params::one_of;
pub use params::{
    Description, Field, JsonText, Kind, Level, Lifetime, MODES, Options, Params, SchemaText, Size,
    Source, TextFields, Time, TokenLifetime, by_name,
};
pub use requests::*;
#[cfg(feature = "flags")]
pub use row_filters::RowFilterOptions;
pub use row_filters::filtered_scopes;
pub use settings::*;
pub use tokens::{ManageOption, OverlapOption, TokenOptions};
