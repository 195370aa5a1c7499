//! Reads a filter by recursive descent.
//!
//! ```text
//! any     = all { "or" all }
//! all     = term { "and" term }
//! term    = "not" term | "(" any ")" | path test
//! path    = ( name | "$" ) { "." name | "[" digits "]" }
//! test    = operator literal | "is" [ "not" ] ( type | "present" )
//!         | [ "not" ] ( "in" "(" literal { "," literal } ")" | "contains" literal )
//! ```
//!
//! A path is always on the left and a literal on the right, so any kind of quote serves for both.

use std::cmp::Ordering;
use std::str::FromStr;
use std::sync::Arc;

use super::field::{Field, Kind, Step};
use super::paths::{OBJECT, PathId, Paths};
use super::{Condition, Expression, Filter, Parsed, Test};
use crate::{Error, Result, limits};

const QUOTES: [char; 3] = ['\'', '"', '`'];

impl TryFrom<String> for Filter {
    type Error = Error;

    fn try_from(source: String) -> Result<Self> {
        Parsed::try_from(source).map(|parsed| Self(Arc::new(parsed)))
    }
}

impl TryFrom<String> for Parsed {
    type Error = Error;

    fn try_from(source: String) -> Result<Self> {
        limits::FILTER.check(source.len())?;
        let mut parser = Parser::of("filter", &source);
        let expression = parser.any(0)?;
        if !parser.rest.is_empty() {
            return Err(parser.expected("`and`, `or` or the end"));
        }
        let Parser { paths, conditions, .. } = parser;
        let mut by_path = vec![Vec::new(); paths.len()];
        conditions.iter().enumerate().for_each(|(at, it)| by_path[it.path].push(at));
        Ok(Self { source, paths, conditions, by_path, expression })
    }
}

impl FromStr for Filter {
    type Err = Error;

    fn from_str(source: &str) -> Result<Self> {
        source.to_owned().try_into()
    }
}

pub(super) fn parse_path(source: &str) -> Result<(Paths, PathId)> {
    limits::FIELD.check(source.len())?;
    let mut parser = Parser::of("field", source);
    let end = parser.path()?;
    if !parser.rest.is_empty() {
        return Err(parser.expected("the end (a name with spaces needs quotes)"));
    }
    Ok((parser.paths, end))
}

/// A member's name as a path must write it, in quotes if need be.
pub(crate) fn quote_name(name: &str) -> String {
    if !name.is_empty() && name.chars().all(in_word) && !name.eq_ignore_ascii_case("not") {
        return name.into();
    }
    format!("\"{}\"", name.replace('"', "\"\""))
}

struct Parser<'a> {
    what: &'static str,
    source: &'a str,
    /// What is still to be read. It never starts with a space.
    rest: &'a str,
    paths: Paths,
    conditions: Vec<Condition>,
}

impl<'a> Parser<'a> {
    fn of(what: &'static str, source: &'a str) -> Self {
        Self {
            what,
            source,
            rest: source.trim_start(),
            paths: Paths::new(),
            conditions: Vec::new(),
        }
    }

    fn any(&mut self, depth: usize) -> Result<Expression> {
        self.separated(|parser| parser.all(depth), |parser| parser.keyword("or"))
            .map(Expression::Any)
    }

    fn all(&mut self, depth: usize) -> Result<Expression> {
        self.separated(|parser| parser.term(depth), |parser| parser.keyword("and"))
            .map(Expression::All)
    }

    fn term(&mut self, depth: usize) -> Result<Expression> {
        limits::FILTER_DEPTH.check(depth).map_err(|error| self.refuse(error.message()))?;
        if self.keyword("not") {
            return Ok(Expression::Not(self.term(depth + 1)?.into()));
        }
        if self.symbol("(") {
            let inner = self.any(depth + 1)?;
            self.require(")", "`and`, `or` or `)`")?;
            return Ok(inner);
        }
        let (start, path) = (self.offset(), self.path()?);
        let path_text = start..self.offset();
        let (is_negated, test) = if self.symbol("!=") || self.symbol("<>") {
            (true, Test::OneOf(vec![self.literal()?]))
        } else if self.keyword("not") {
            (true, self.membership("`in` or `contains`")?)
        } else if self.keyword("is") {
            (self.keyword("not"), self.type_test()?)
        } else {
            (false, self.test()?)
        };
        let condition = Expression::Condition(self.conditions.len());
        self.conditions.push(Condition { path, path_text, test });
        Ok(if is_negated { Expression::Not(condition.into()) } else { condition })
    }

    fn type_test(&mut self) -> Result<Test> {
        if self.keyword("present") {
            return Ok(Test::Present);
        }
        let kind = Kind::ALL.into_iter().find(|kind| self.keyword(kind.name()));
        kind.map(Test::Is)
            .ok_or_else(|| self.expected("number, text, boolean, list, object, null or present"))
    }

    fn path(&mut self) -> Result<PathId> {
        let mut path = if self.symbol("$") { self.paths.root() } else { self.name(OBJECT)? };
        loop {
            if self.symbol(".") {
                path = self.name(path)?;
            } else if self.symbol("[") {
                let digits = self.word();
                let index = digits.parse().map_err(|_| self.expected("an index, from 0"))?;
                self.skip(digits.len());
                self.require("]", "`]`")?;
                path = self.paths.extend(path, Step::Index(index));
            } else {
                return Ok(path);
            }
        }
    }

    fn name(&mut self, parent: PathId) -> Result<PathId> {
        if let Some(name) = self.quoted()? {
            return Ok(self.paths.extend(parent, Step::Name(&name)));
        }
        let name = self.word();
        if name.is_empty() {
            return Err(self.expected("a field name"));
        }
        self.skip(name.len());
        Ok(self.paths.extend(parent, Step::Name(name)))
    }

    fn test(&mut self) -> Result<Test> {
        if self.symbol("==") || self.symbol("=") {
            return Ok(Test::OneOf(vec![self.literal()?]));
        }
        let accepts = match () {
            () if self.symbol("<=") => Ordering::is_le,
            () if self.symbol(">=") => Ordering::is_ge,
            () if self.symbol("<") => Ordering::is_lt,
            () if self.symbol(">") => Ordering::is_gt,
            () => {
                return self.membership(
                    "= != < <= > >= `in`, `contains` or `is` (a field name with spaces needs quotes)",
                );
            }
        };
        Ok(Test::Order(accepts, self.literal()?))
    }

    fn membership(&mut self, expected: &str) -> Result<Test> {
        if self.keyword("contains") {
            return self.literal().map(Test::Contains);
        }
        if !self.keyword("in") {
            return Err(self.expected(expected));
        }
        self.require("(", "`(` (to look inside a field, write FIELD contains VALUE)")?;
        let literals = self.separated(Self::literal, |parser| parser.symbol(","))?;
        self.require(")", "`,` or `)`")?;
        Ok(Test::OneOf(literals))
    }

    fn literal(&mut self) -> Result<Field<'static>> {
        if let Some(text) = self.quoted()? {
            return Ok(Field::Text(text.into()));
        }
        let token = self.peek(|c| in_word(c) || matches!(c, '.' | '+'));
        let literal = match token.to_ascii_lowercase().as_str() {
            "null" => Field::Null,
            "true" => Field::Bool(true),
            "false" => Field::Bool(false),
            number => Field::number(number).and_then(|it| it.to_scalar()).ok_or_else(|| {
                self.expected("a 'string' in quotes, a number, true, false or null")
            })?,
        };
        self.skip(token.len());
        Ok(literal)
    }

    /// Text in quotes, in which a doubled quote stands for one.
    fn quoted(&mut self) -> Result<Option<String>> {
        let Some(quote) = self.rest.chars().next().filter(|c| QUOTES.contains(c)) else {
            return Ok(None);
        };
        let (mut text, mut rest) = (String::new(), self.rest);
        while let Some(inside) = rest.strip_prefix(quote) {
            let unclosed = || self.refuse(&format!("this {quote} is never closed"));
            let (part, after) = inside.split_once(quote).ok_or_else(unclosed)?;
            text.push_str(part);
            text.extend(after.starts_with(quote).then_some(quote));
            rest = after;
        }
        self.rest = rest.trim_start();
        Ok(Some(text))
    }

    fn separated<T>(
        &mut self,
        element: impl Fn(&mut Self) -> Result<T>,
        separator: impl Fn(&mut Self) -> bool,
    ) -> Result<Vec<T>> {
        let mut elements = vec![element(self)?];
        while separator(self) {
            elements.push(element(self)?);
        }
        Ok(elements)
    }

    fn keyword(&mut self, keyword: &str) -> bool {
        let found = self.word().eq_ignore_ascii_case(keyword);
        self.skip(if found { keyword.len() } else { 0 });
        found
    }

    fn symbol(&mut self, symbol: &str) -> bool {
        let found = self.rest.starts_with(symbol);
        self.skip(if found { symbol.len() } else { 0 });
        found
    }

    fn require(&mut self, symbol: &str, expected: &str) -> Result<()> {
        if self.symbol(symbol) { Ok(()) } else { Err(self.expected(expected)) }
    }

    fn word(&self) -> &'a str {
        self.peek(in_word)
    }

    fn peek(&self, belongs: impl Fn(char) -> bool) -> &'a str {
        &self.rest[..self.rest.find(|c| !belongs(c)).unwrap_or(self.rest.len())]
    }

    fn offset(&self) -> usize {
        self.source.len() - self.rest.len()
    }

    fn skip(&mut self, len: usize) {
        self.rest = self.rest[len..].trim_start();
    }

    fn expected(&self, what: &str) -> Error {
        let found = match self.rest.split_whitespace().next() {
            Some(token) => format!("`{token:.30}`"),
            None => "the end".into(),
        };
        self.refuse(&format!("found {found}, expected {what}"))
    }

    fn refuse(&self, why: &str) -> Error {
        let column = self.source[..self.offset()].chars().count() + 1;
        Error::invalid(format!("the {}, at column {column}: {why}", self.what))
    }
}

fn in_word(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '-')
}
