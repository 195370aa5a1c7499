//! Turns boon's tree of errors into one sentence.
//!
//! It quotes no value, since whoever wrote a part of an item may not be allowed to read the rest.

use boon::{ErrorKind, InstanceToken, ValidationError};

use crate::multiples;

/// The field, what is wrong with it, and where the schema says so.
pub(crate) fn with_rule(error: &ValidationError) -> String {
    let cause = first_cause(error);
    let place = cause.schema_url.split_once('#').map_or("", |(_, pointer)| pointer);
    if matches!(&cause.kind, ErrorKind::Format { want, .. } if multiples::is_format(want))
        && let Some((place, _)) = place.rsplit_once("/allOf/")
    {
        return format!("{} (rule #{place:.200}/multipleOf)", without_rule(cause));
    }
    let keyword = match &cause.kind {
        // boon misspells it.
        ErrorKind::AdditionalProperties { .. } => Some("/additionalProperties".into()),
        kind => kind.keyword_path().map(|it| format!("/{}", it.keyword)),
    };
    format!("{} (rule #{place:.200}{})", without_rule(cause), keyword.unwrap_or_default())
}

pub(crate) fn without_rule(error: &ValidationError) -> String {
    let cause = first_cause(error);
    let fault = match &cause.kind {
        ErrorKind::FalseSchema => "is not allowed".into(),
        ErrorKind::Format { want, err, .. } if multiples::is_format(want) => err.to_string(),
        ErrorKind::Format { want, .. } => format!("is not a valid {want}"),
        ErrorKind::Pattern { want, .. } => format!("does not match {want}"),
        ErrorKind::Minimum { want, .. } => format!("must be at least {want}"),
        ErrorKind::Maximum { want, .. } => format!("must be at most {want}"),
        ErrorKind::ExclusiveMinimum { want, .. } => format!("must be more than {want}"),
        ErrorKind::ExclusiveMaximum { want, .. } => format!("must be less than {want}"),
        ErrorKind::MultipleOf { want, .. } => format!("must be a multiple of {want}"),
        other => other.to_string(),
    };
    match &cause.instance_location.tokens[..] {
        [] => format!("the value: {fault:.300}"),
        path => format!("field {:.200}: {fault:.300}", field(path)),
    }
}

fn first_cause<'e, 's, 'v>(error: &'e ValidationError<'s, 'v>) -> &'e ValidationError<'s, 'v> {
    let depth = error.instance_location.tokens.len();
    let cause = match error.kind {
        ErrorKind::Schema { .. }
        | ErrorKind::Group
        | ErrorKind::Reference { .. }
        | ErrorKind::AllOf => error.causes.first(),
        // If only one alternative is for a value of this type, that is the one that was meant.
        ErrorKind::AnyOf | ErrorKind::OneOf(None) => {
            let mut meant = error.causes.iter().map(first_cause).filter(|it| {
                !matches!(it.kind, ErrorKind::Type { .. })
                    || it.instance_location.tokens.len() > depth
            });
            return meant.next().filter(|_| meant.next().is_none()).unwrap_or(error);
        }
        _ => None,
    };
    cause.map_or(error, first_cause)
}

/// As in `size.width` or `tags[0]`.
fn field(path: &[InstanceToken]) -> String {
    let step = |(at, token): (usize, &InstanceToken)| match token {
        InstanceToken::Item(index) => format!("[{index}]"),
        InstanceToken::Prop(name) if at == 0 => format!("{name:.64}"),
        InstanceToken::Prop(name) => format!(".{name:.64}"),
    };
    path.iter().enumerate().map(step).collect()
}
