//! A validator that lets no two items of a namespace have the same value in one field.

use foreshore_plugin::{Change, Query, Result, Transaction};
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"an object like {"field":"email"}"#)]
struct Config {
    field: String,
}

/// An item may lack the field, or have null there.
fn validate(tx: &Transaction, change: Change) -> Result<()> {
    let Some(after) = &change.after else { return Ok(()) };
    let Config { field } = tx.config()?;
    let item: Value = after.json()?;
    let value = field.split('.').fold(&item, |object, name| &object[name]);
    if value.is_null() {
        return Ok(());
    }
    if value.is_array() || value.is_object() {
        return Err(format!("field {field} must be a text, a number or a boolean").into());
    }
    let same = Query::scope(&change.ns, "").filter(format!("{field} = :value")).keys_only();
    let mut holders = tx.scan(same.param("value", value.clone()));
    // The author may not be allowed to know which item it is.
    match holders.any(|it| it.id != change.id || it.key != change.key) {
        true => {
            Err(format!("field {field} must be unique, and another item has this value").into())
        }
        false => Ok(()),
    }
}

foreshore_plugin::functions!(config: Config; validate);

#[cfg(test)]
mod tests {
    use foreshore_plugin::Put;

    use super::*;

    #[test]
    fn only_the_item_that_has_a_value_may_be_written_with_it() {
        let tx = Transaction::in_memory().with_config(r#"{"field":"mail"}"#);
        tx.put(Put::new("people", "ann", r#"{"mail":"a"}"#));
        let write =
            |id: &str, json: &str| validate(&tx, Change::new("people", id).with_after(json));
        write("ann", r#"{"mail":"a","age":30}"#).unwrap();
        write("bob", r#"{"mail":"b"}"#).unwrap();
        write("bob", "{}").unwrap();
        assert!(write("bob", r#"{"mail":"a"}"#).unwrap_err().to_string().contains("unique"));
        assert!(write("bob", r#"{"mail":["a"]}"#).is_err());
    }
}
