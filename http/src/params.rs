//! A request's query string. Nothing in it is ignored: a misspelt name may be a condition.

use std::fmt::Display;
use std::str::FromStr;

use bytes::Bytes;
use foreshore_model::units::{parse_duration, parse_plain_time};
use foreshore_model::{Delay, Error, ReadLevel, Result, Timestamp};
use percent_encoding::percent_decode_str;

pub(crate) struct Params {
    /// Values stay bytes, since a key need not be text.
    given: Vec<(String, Bytes)>,
    known: Vec<&'static str>,
}

impl Params {
    pub fn parse(query: &str) -> Self {
        let decode = |text: &str| Vec::from_iter(percent_decode_str(&text.replace('+', " ")));
        let pair = |pair: &str| {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            (String::from_utf8_lossy(&decode(name)).into_owned(), decode(value).into())
        };
        let given = query.split('&').filter(|pair| !pair.is_empty()).map(pair).collect();
        Self { given, known: Vec::new() }
    }

    pub fn repeated(&mut self, name: &'static str) -> Vec<Bytes> {
        self.known.push(name);
        self.given.extract_if(.., |(given, _)| given == name).map(|(_, value)| value).collect()
    }

    pub fn bytes(&mut self, name: &'static str) -> Result<Option<Bytes>> {
        match &self.repeated(name)[..] {
            [_, _, ..] => Err(Error::invalid(format!("parameter {name} is given twice"))),
            one_or_none => Ok(one_or_none.first().cloned()),
        }
    }

    pub fn read<T, E: Display>(
        &mut self,
        name: &'static str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let Some(value) = self.bytes(name)? else { return Ok(None) };
        let refuse = |why: &dyn Display| Error::invalid(format!("parameter {name}: {why}"));
        let text = str::from_utf8(&value).map_err(|_| refuse(&"it is not UTF-8"))?;
        parse(text).map(Some).map_err(|why| refuse(&why))
    }

    pub fn get<T: FromStr<Err: Display>>(&mut self, name: &'static str) -> Result<Option<T>> {
        self.read(name, str::parse)
    }

    /// Its name alone turns it on.
    pub fn switch(&mut self, name: &'static str) -> Result<bool> {
        let on = self.read(name, |text| match &*text.to_ascii_lowercase() {
            "" | "true" | "1" => Ok(true),
            "false" | "0" => Ok(false),
            _ => Err("expected true or false"),
        });
        Ok(on?.unwrap_or(false))
    }

    pub fn time(&mut self, name: &'static str) -> Result<Option<Timestamp>> {
        // The plus of a zone's offset, if it was not escaped, has become a space.
        self.read(name, |text| {
            parse_plain_time(text).or_else(|error| match text.rsplit_once(' ') {
                Some((time, offset)) if time.contains(':') => {
                    parse_plain_time(&format!("{time}+{offset}"))
                }
                _ => Err(error),
            })
        })
    }

    pub fn freshness(&mut self) -> Result<Option<ReadLevel>> {
        let named = self.read("read", |text| match text {
            "local" => Ok(ReadLevel::Local),
            "latest" => Ok(ReadLevel::Latest),
            _ => Err("expected local or latest"),
        });
        let at_least = self.get("at_least")?.map(ReadLevel::AtLeast);
        let max_stale = self.read("max_stale", parse_duration)?.map(ReadLevel::MaxStale);
        one_of("read, at_least and max_stale", [named?, at_least, max_stale])
    }

    pub fn delay(&mut self) -> Result<Option<Delay>> {
        let (after, at) = (self.read("delay", parse_duration)?, self.time("at")?);
        one_of("delay and at", [after.map(drop), at.map(drop)])?;
        Ok(Delay::if_any(at, after, self.read("jitter", parse_duration)?))
    }

    /// Refuses whatever the route has not asked for.
    pub fn finish(&self) -> Result<()> {
        let Some((name, _)) = self.given.first() else { return Ok(()) };
        let known = self.known.join(", ");
        Err(Error::invalid(format!("unknown parameter \"{name:.64}\"; this takes {known}")))
    }
}

pub(crate) fn one_of<T, const N: usize>(names: &str, given: [Option<T>; N]) -> Result<Option<T>> {
    let mut given = given.into_iter().flatten();
    match (given.next(), given.next()) {
        (first, None) => Ok(first),
        _ => Err(Error::invalid(format!("give only one of {names}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_any_bytes() {
        let key = Params::parse("key=%ff%00+%2B%26é").bytes("key");
        assert_eq!(key.unwrap().unwrap(), &b"\xff\0 +&\xc3\xa9"[..]);
    }

    #[test]
    fn a_zone_means_the_same_whether_or_not_its_plus_was_escaped() {
        for time in ["1970-01-01T01:00:01+01:00", "1970-01-01%2001:00:01%2B01:00"] {
            let read = Params::parse(&format!("at={time}")).time("at");
            assert_eq!(read, Ok(Some(Timestamp::from_micros(1_000_000))));
        }
    }

    #[test]
    fn nothing_is_ignored() {
        let mut params = Params::parse("wait&wait=0&if_absnet&read=local&max_stale=1s");
        assert!(params.switch("wait").unwrap_err().message().contains("twice"));
        assert!(params.freshness().unwrap_err().message().contains("only one of"));
        assert!(params.finish().unwrap_err().message().contains("\"if_absnet\"; this takes wait"));
    }
}
