//! Reading a request, as `encode` in `sdk/js/src/wire.ts` wrote it.
//!
//! A request is a sequence of fields. Each starts with a little-endian `u32`: the length of its
//! bytes, the number of its elements if it is a list, or all ones if it is absent. Numbers and
//! switches are text.

use std::borrow::Cow;
use std::time::Duration;

use foreshore::units::parse_duration;
use foreshore::{Db, Error, ReadLevel, RequestId, Result};

use crate::arguments;
use crate::keywords::{Keywords, Language};
use crate::requests::Arguments;

pub(super) const ABSENT: u32 = u32::MAX;

pub struct Request<'a> {
    pub method: &'a str,
    pub timeout: Option<Duration>,
    level: Option<ReadLevel>,
    /// For a write, call or delay that names no id. A host that may send it again sets this.
    pub id: Option<RequestId>,
    /// The host has sent it before, under the same id, and had no answer.
    pub is_repeat: bool,
    pub arguments: Reader<'a>,
}

impl<'a> Request<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut arguments = Reader(bytes);
        let method = arguments.text()?;
        let timeout = arguments.optional_text()?.map(parse_duration).transpose()?;
        let reading = arguments.keywords()?;
        let level = if reading.given.is_empty() { None } else { arguments::read_level(reading)? };
        Ok(Self { method, timeout, level, id: None, is_repeat: false, arguments })
    }

    /// The handle, with this request's timeout and freshness.
    pub(super) fn view<'d>(&self, db: &'d Db) -> Cow<'d, Db> {
        let mut view = Cow::Borrowed(db);
        if let Some(timeout) = self.timeout {
            view = Cow::Owned(view.with_timeout(timeout));
        }
        if let Some(level) = self.level {
            view = Cow::Owned(view.with_read_level(level));
        }
        if self.is_repeat {
            view = Cow::Owned(view.repeating());
        }
        view
    }
}

/// The fields that have yet to be read.
pub struct Reader<'a>(&'a [u8]);

fn malformed() -> Error {
    Error::internal("a request is malformed; the package's files may be of different builds")
}

impl<'a> Reader<'a> {
    fn header(&mut self) -> Result<Option<usize>> {
        let (header, rest) = self.0.split_first_chunk::<4>().ok_or_else(malformed)?;
        self.0 = rest;
        let header = u32::from_le_bytes(*header);
        Ok((header != ABSENT).then_some(header as usize))
    }

    pub fn optional_bytes(&mut self) -> Result<Option<&'a [u8]>> {
        let Some(len) = self.header()? else { return Ok(None) };
        let (bytes, rest) = self.0.split_at_checked(len).ok_or_else(malformed)?;
        self.0 = rest;
        Ok(Some(bytes))
    }

    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        self.optional_bytes()?.ok_or_else(malformed)
    }

    pub fn optional_text(&mut self) -> Result<Option<&'a str>> {
        self.optional_bytes()?.map(str::from_utf8).transpose().map_err(|_| malformed())
    }

    pub fn text(&mut self) -> Result<&'a str> {
        self.optional_text()?.ok_or_else(malformed)
    }

    pub fn number(&mut self) -> Result<u64> {
        self.count()?.ok_or_else(malformed)
    }

    pub fn optional_list<T>(
        &mut self,
        mut read: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Option<Vec<T>>> {
        let Some(len) = self.header()? else { return Ok(None) };
        let mut list = Vec::new();
        for _ in 0..len {
            list.push(read(self)?);
        }
        Ok(Some(list))
    }

    pub fn list<T>(&mut self, read: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.optional_list(read)?.ok_or_else(malformed)
    }

    /// A list of lists. `read` takes all the fields of one of those.
    pub fn tuples<T>(&mut self, mut read: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.list(|reader| {
            reader.header()?;
            read(reader)
        })
    }
}

impl Arguments for Reader<'_> {
    type Error = Error;

    fn string(&mut self) -> Result<String> {
        self.text().map(String::from)
    }

    fn optional_string(&mut self) -> Result<Option<String>> {
        Ok(self.optional_text()?.map(String::from))
    }

    fn count(&mut self) -> Result<Option<u64>> {
        let Some(text) = self.optional_text()? else { return Ok(None) };
        let refuse = |_| Error::invalid(format!("expected a count, and {text:.40} is not one"));
        text.parse::<u64>().map(Some).map_err(refuse)
    }

    fn switch(&mut self) -> Result<bool> {
        Ok(self.text()? == "true")
    }

    fn keywords(&mut self) -> Result<Keywords> {
        let given = self.tuples(|pair| Ok((pair.string()?, pair.bytes()?.to_vec())))?;
        Ok(Keywords { language: Language::JavaScript, given })
    }

    fn convert(error: Error) -> Error {
        error
    }
}
