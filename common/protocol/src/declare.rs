//! The macro that turns the list of requests into the `Request` enum, its rules, and a type for each.

/// Each entry is an enum variant, the variant of `Reply` that answers it, and every field of `Rules`.
/// A rule is an expression, which may use the request's fields.
macro_rules! declare_requests {
    ($(
        $(#[doc = $doc:literal])*
        $(#[serde($($serde:tt)*)])?
        $name:ident
        $(($binding:ident: $payload:ty))?
        $({ $($(#[$attribute:meta])* $field:ident: $type:ty),* $(,)? })?
        -> $reply:ident $(($output:ty))?
        where $($rule:ident: $value:expr),+;
    )+) => {
        /// Any request, as it travels.
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(rename_all = "snake_case", deny_unknown_fields)]
        pub enum Request {$(
            $(#[doc = $doc])*
            $(#[serde($($serde)*)])?
            $name $(($payload))? $({ $($(#[$attribute])* $field: $type),* })?,
        )+}

        impl Request {
            #[inline]
            #[allow(unused_variables, reason = "few rules depend on a request's fields")]
            pub fn rules(&self) -> Rules<'_> {
                match self {$(
                    Self::$name $(($binding))? $({ $($field),* })? => Rules { $($rule: $value),+ },
                )+}
            }
        }

        $(
            declare_requests!(@type $(#[doc = $doc])* $name $(($payload))? $({ $($field: $type),* })?);

            impl From<$name> for Request {
                fn from($name $(($binding))? $({ $($field),* })?: $name) -> Self {
                    Self::$name $(($binding))? $({ $($field),* })?
                }
            }

            impl TypedRequest for $name {
                declare_requests!(@reply $reply $($output)?);
            }
        )+
    };

    (@type $(#[$doc:meta])* $name:ident $(($payload:ty))?) => {
        $(#[$doc])*
        pub struct $name $((pub $payload))?;
    };
    (@type $(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* }) => {
        $(#[$doc])*
        pub struct $name { $(pub $field: $type),* }
    };

    (@reply $reply:ident) => {
        type Output = ();

        fn output(reply: Reply) -> Result<()> {
            if let Reply::$reply = reply { Ok(()) } else { Err(reply.unexpected()) }
        }
    };
    (@reply $reply:ident $output:ty) => {
        type Output = $output;

        fn output(reply: Reply) -> Result<$output> {
            match reply {
                Reply::$reply(output) => Ok($crate::rare::Content::<$output>::into_content(output)),
                other => Err(other.unexpected()),
            }
        }
    };
}
pub(crate) use declare_requests;
