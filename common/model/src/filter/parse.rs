//! Reads a filter by recursive descent.
//!
//! ```text
//! any     = all { "or" all }
//! all     = term { "and" term }
//! term    = "not" term | "(" any ")" | "exists" "(" path ")" | distance | path test
//! path    = ( name | "$" ) { "." name | "[" digits "]" }
//! test    = "is" [ "not" ] ( type | "present" ) | [ "not" ] "exists"
//!         | compare [ "ignoring" "case" ]
//! compare = operator ( literal | path )
//!         | [ "not" ] ( "in" list | "contains" literal | "starts" "with" literal )
//! list    = "(" [ literal { "," literal } ] ")" | ":" name
//! literal = text | number | "true" | "false" | "null" | ":" name
//! distance = "distance" "(" path "," path "," literal "," literal ")" operator literal
//! ```
//!
//! Quotes make a name on the left and a text on the right, so any kind of quote serves for both.
//! Only `not` is reserved: every other keyword stands where no field can, or before a parenthesis.
//! After `=` or `!=` a path must start with `$`, because a bare word there is nearly always a text
//! that has lost its quotes.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;
use std::sync::Arc;

use super::field::{Field, Kind, Step};
use super::pair::{Pair, Point, Relation};
use super::paths::{OBJECT, PathId, Paths};
use super::{Condition, Expression, Filter, Operand, Parsed, Test};
use crate::{Error, Result, limits};

const QUOTES: [char; 3] = ['\'', '"', '`'];
const LITERAL: &str = "a 'string' in quotes, a number, true, false, null or a :parameter";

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
        let expression = parser.filter()?;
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

/// The text of a filter, with each parameter replaced by its literal or list.
pub(super) fn bind<'a>(source: &'a str, literals: BTreeMap<&'a str, &'a str>) -> Result<String> {
    limits::FILTER.check(source.len())?;
    let mut parser = Parser::of("filter", source);
    parser.binding.literals = literals;
    parser.filter()?;
    let Binding { literals, used, mut text, copied } = parser.binding;
    if let Some(name) = literals.keys().find(|name| !used.contains(*name)) {
        let why = format!("the parameter `{name:.64}` is given, but the filter has no :{name:.64}");
        return Err(Error::invalid(why));
    }
    text.push_str(&source[copied..]);
    Ok(text)
}

/// A tree of just the path that a filter has written so.
pub(super) fn chain(text: &str) -> Option<Paths> {
    let mut parser = Parser::of("field", text);
    parser.path().ok()?;
    Some(parser.paths)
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
    binding: Binding<'a>,
}

#[derive(Default)]
struct Binding<'a> {
    /// For each parameter, its value as a filter writes it.
    literals: BTreeMap<&'a str, &'a str>,
    used: BTreeSet<&'a str>,
    /// The first `copied` bytes of the source, with literals in place of the parameters.
    text: String,
    copied: usize,
}

impl<'a> Parser<'a> {
    fn of(what: &'static str, source: &'a str) -> Self {
        Self {
            what,
            source,
            rest: source.trim_start(),
            paths: Paths::new(),
            conditions: Vec::new(),
            binding: Binding::default(),
        }
    }

    fn filter(&mut self) -> Result<Expression> {
        let expression = self.any(0)?;
        if !self.rest.is_empty() {
            return Err(self.expected("`and`, `or` or the end"));
        }
        Ok(expression)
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
        if self.function("distance") {
            return self.distance();
        }
        if self.function("exists") {
            let field = self.operand()?;
            self.require(")", "`)`")?;
            return Ok(self.condition(field, Test::Present));
        }
        let field = self.operand()?;
        let (is_negated, mut test) = if self.symbol("!=") || self.symbol("<>") {
            (true, self.equality(&field)?)
        } else if self.keyword("not") {
            (true, self.named_test("`in`, `contains`, `starts with` or `exists`")?)
        } else if self.keyword("is") {
            (self.keyword("not"), self.type_test()?)
        } else {
            (false, self.test(&field)?)
        };
        if !matches!(test, Test::Is(_) | Test::Present) && self.keyword("ignoring") {
            self.require_keyword("case")?;
            test = test.ignoring_case();
        }
        let condition = self.condition(field, test);
        Ok(if is_negated { Expression::Not(condition.into()) } else { condition })
    }

    fn condition(&mut self, field: Operand, test: Test) -> Expression {
        self.conditions.push(Condition::new(field, test));
        Expression::Condition(self.conditions.len() - 1)
    }

    /// From just inside the parenthesis.
    fn distance(&mut self) -> Result<Expression> {
        const COMMA: &str = "`,`, as in distance(lat, lon, 48.85, 2.35) < 500";
        let latitude = self.operand()?;
        self.require(",", COMMA)?;
        let longitude = self.operand()?;
        self.require(",", COMMA)?;
        let north = self.number("a latitude, from -90 to 90", 90.0)?;
        self.require(",", COMMA)?;
        let east = self.number("a longitude, from -180 to 180", 180.0)?;
        self.require(")", "`)`")?;
        let accepts = self.order().ok_or_else(|| self.expected("< <= > or >="))?;
        let metres = self.number("a number of metres", f64::INFINITY)?;
        let from = Point { latitude: north, longitude: east };
        let relation = Relation::Distance { from, accepts, metres };
        let test = self.pair([latitude.clone(), longitude], relation)?;
        let mut terms = vec![self.condition(latitude.clone(), test)];
        if accepts(Ordering::Less) {
            // These follow from the test, and let it use an index on the latitude.
            let bounds: [fn(Ordering) -> bool; 2] = [Ordering::is_ge, Ordering::is_le];
            for (bound, degrees) in bounds.into_iter().zip(from.latitudes_within(metres)) {
                let literal = Field::Decimal(degrees, degrees.to_string().into());
                terms.push(self.condition(latitude.clone(), Test::Order(bound, literal)));
            }
        }
        Ok(Expression::All(terms))
    }

    fn pair(&mut self, operands: [Operand; 2], relation: Relation) -> Result<Test> {
        let chain_of = |operand: &Operand| {
            let steps = chain(&self.source[operand.text.clone()]);
            steps.filter(|it| it.steps().next().is_some()).ok_or_else(|| {
                let why = "`$` needs a field after it here, as in $.cost; a parameter is :name";
                self.refuse_at(operand.text.start, why)
            })
        };
        let (left, right) = (chain_of(&operands[0])?, chain_of(&operands[1])?);
        Ok(Test::Pair(Pair::new(operands, [&left, &right], relation, &mut self.paths).into()))
    }

    fn operand(&mut self) -> Result<Operand> {
        let (start, path) = (self.offset(), self.path()?);
        Ok(Operand { path, text: start..self.offset() })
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

    fn test(&mut self, field: &Operand) -> Result<Test> {
        if self.symbol("==") || self.symbol("=") {
            return self.equality(field);
        }
        let Some(accepts) = self.order() else {
            return self.named_test(
                "= != < <= > >= `in`, `contains`, `starts with`, `exists` or `is` \
                 (a field name with spaces needs quotes)",
            );
        };
        if self.rest.starts_with('$') || self.is_at_name() {
            let other = self.operand()?;
            return self.pair([field.clone(), other], Relation::Order(accepts));
        }
        Ok(Test::Order(accepts, self.literal()?))
    }

    fn equality(&mut self, field: &Operand) -> Result<Test> {
        if self.rest.starts_with('$') {
            let other = self.operand()?;
            return self.pair([field.clone(), other], Relation::Equal);
        }
        if self.is_at_name() {
            let name = self.token();
            return Err(self.expected(&format!("{LITERAL} (for a field, write $.{name:.30})")));
        }
        Ok(Test::OneOf(vec![self.literal()?]))
    }

    /// Whether a bare name comes next, and not a word that some language prints for a value.
    fn is_at_name(&self) -> bool {
        let token = self.token();
        let values = ["null", "true", "false", "none", "undefined", "nan", "inf", "infinity"];
        token.starts_with(|c: char| c.is_alphabetic() || c == '_')
            && !values.iter().any(|value| token.eq_ignore_ascii_case(value))
    }

    fn order(&mut self) -> Option<fn(Ordering) -> bool> {
        let accepts: fn(Ordering) -> bool = match () {
            () if self.symbol("<=") => Ordering::is_le,
            () if self.symbol(">=") => Ordering::is_ge,
            () if self.symbol("<") => Ordering::is_lt,
            () if self.symbol(">") => Ordering::is_gt,
            () => return None,
        };
        Some(accepts)
    }

    fn named_test(&mut self, expected: &str) -> Result<Test> {
        if self.keyword("exists") {
            return Ok(Test::Present);
        }
        if self.keyword("starts") {
            self.require_keyword("with")?;
            let start = self.literal_that("a 'string'", &|it| it.kind() == Kind::Text)?;
            return Ok(Test::StartsWith(start));
        }
        if self.keyword("contains") {
            return self.literal().map(Test::Contains);
        }
        if !self.keyword("in") {
            return Err(self.expected(expected));
        }
        let literals = self.list()?;
        Ok(if literals.is_empty() { Test::Never } else { Test::OneOf(literals) })
    }

    fn list(&mut self) -> Result<Vec<Field<'static>>> {
        if let Some(list) = self.parameter(true)? {
            return Parser::of(self.what, list).list();
        }
        self.require("(", "`(` (to look inside a field, write FIELD contains VALUE)")?;
        if self.symbol(")") {
            return Ok(Vec::new());
        }
        let literals = self.separated(Self::literal, |parser| parser.symbol(","))?;
        self.require(")", "`,` or `)`")?;
        Ok(literals)
    }

    /// If a parameter comes next, its value as a filter writes it.
    fn parameter(&mut self, wants_list: bool) -> Result<Option<&'a str>> {
        let Some(after) = self.rest.strip_prefix(':') else { return Ok(None) };
        let name = after.split(|c| !in_word(c)).next().unwrap_or_default();
        let refuse = |why: &str| self.refuse(&format!("the parameter `:{name:.64}` {why}"));
        let literal = *self.binding.literals.get(name).ok_or_else(|| refuse("has no value"))?;
        match (literal.starts_with('('), wants_list) {
            (true, false) => return Err(refuse("is a list, which goes straight after `in`")),
            (false, true) => return Err(refuse("must be a list, since it follows `in`")),
            _ => {}
        }
        let start = self.offset();
        let Binding { used, text, copied, .. } = &mut self.binding;
        used.insert(name);
        text.push_str(&self.source[*copied..start]);
        // Or `contains:n` would become one word.
        if text.ends_with(in_word) {
            text.push(' ');
        }
        text.push_str(literal);
        *copied = start + 1 + name.len();
        let len = text.len();
        limits::FILTER.check(len).map_err(|error| {
            self.refuse(&format!("with the value of `:{name:.64}`, the {}", error.message()))
        })?;
        self.skip(1 + name.len());
        Ok(Some(literal))
    }

    /// A number that is no further from zero than `most`.
    fn number(&mut self, expected: &str, most: f64) -> Result<f64> {
        let fits = |field: &Field| field.float().is_some_and(|it| it.abs() <= most);
        Ok(self.literal_that(expected, &fits)?.float().unwrap_or_default())
    }

    fn literal_that(
        &mut self,
        expected: &str,
        fits: &dyn Fn(&Field) -> bool,
    ) -> Result<Field<'static>> {
        let (before, literal) = (self.rest, self.literal()?);
        if fits(&literal) {
            return Ok(literal);
        }
        self.rest = before;
        Err(self.expected(expected))
    }

    fn literal(&mut self) -> Result<Field<'static>> {
        if let Some(literal) = self.parameter(false)? {
            return Parser::of(self.what, literal).literal();
        }
        if let Some(text) = self.quoted()? {
            return Ok(Field::Text(text.into()));
        }
        let token = self.token();
        let literal = match token.to_ascii_lowercase().as_str() {
            "null" => Field::Null,
            "true" => Field::Bool(true),
            "false" => Field::Bool(false),
            number => Field::number(number)
                .and_then(|it| it.to_scalar())
                .ok_or_else(|| self.expected(LITERAL))?,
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

    fn require_keyword(&mut self, keyword: &str) -> Result<()> {
        if self.keyword(keyword) { Ok(()) } else { Err(self.expected(&format!("`{keyword}`"))) }
    }

    /// Reads a name and a parenthesis. Without the parenthesis, the name is a field's.
    fn function(&mut self, name: &str) -> bool {
        let before = self.rest;
        let found = self.keyword(name) && self.symbol("(");
        if !found {
            self.rest = before;
        }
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

    /// What may be a number, `true`, `false` or `null`.
    fn token(&self) -> &'a str {
        self.peek(|c| in_word(c) || matches!(c, '.' | '+'))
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
        self.refuse_at(self.offset(), why)
    }

    fn refuse_at(&self, offset: usize, why: &str) -> Error {
        let column = self.source[..offset].chars().count() + 1;
        Error::invalid(format!("the {}, at column {column}: {why}", self.what))
    }
}

pub(super) fn in_word(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '-')
}
