//! Patterns of names, as psql's `\dt` takes them, and the names that each may match.

use std::ops::Range;

/// In bytes, for a pattern as it is given and with its counted repetitions written out.
pub const LONGEST: usize = 4096;
/// The server compiles an expression in time that grows with the cube of its optional parts.
/// A name is too short to need more than this many.
const MOST_OPTIONAL: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// `None` stands for every database.
    pub database: Option<Part>,
    /// `None` stands for the search path.
    pub schema: Option<Part>,
    pub table: Part,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Any,
    Exactly(String),
    /// Every name that the regular expression matches has this prefix and this suffix.
    Like {
        expression: String,
        prefix: String,
        suffix: String,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Token {
    Plain(char),
    Star,
    AnyCharacter,
    /// Goes into the regular expression as it is.
    Operator(char),
}

impl Pattern {
    /// `Err` says what is wrong with it.
    pub fn parse(pattern: &str) -> Result<Pattern, String> {
        let pattern = pattern.trim_ascii();
        let (mut parts, mut part, mut is_quoted) = (Vec::new(), Vec::new(), false);
        let mut characters = pattern.chars().peekable();
        while let Some(character) = characters.next() {
            match character {
                '"' if is_quoted && characters.next_if_eq(&'"').is_some() => {
                    part.push(Token::Plain('"'));
                }
                '"' => is_quoted = !is_quoted,
                _ if is_quoted => part.push(Token::Plain(character)),
                '.' => parts.push(std::mem::take(&mut part)),
                '*' if part.last() == Some(&Token::Star) => {}
                '*' => part.push(Token::Star),
                '?' => part.push(Token::AnyCharacter),
                _ if character.is_ascii_punctuation() && character != '$' => {
                    part.push(Token::Operator(character));
                }
                _ => part.push(Token::Plain(character.to_ascii_lowercase())),
            }
        }
        if is_quoted {
            return Err("a double quote is not closed".into());
        }
        if parts.len() > 2 {
            return Err("it has more than a database, a schema and a table".into());
        }
        if part.is_empty() || parts.iter().any(Vec::is_empty) {
            return Err("a name in it is empty".into());
        }
        let mut qualifier = || parts.pop().map(|tokens| Part::new(&tokens)).transpose();
        let (schema, database, table) = (qualifier()?, qualifier()?, Part::new(&part)?);
        let everywhere = (table == Part::Any).then_some(Part::Any);
        Ok(Pattern { database, schema: schema.or(everywhere), table })
    }

    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.database.iter().chain(&self.schema).chain([&self.table])
    }
}

impl Token {
    fn plain(&self) -> Option<char> {
        match *self {
            Token::Plain(character) => Some(character),
            // Such as `-` and `,`, which mean something only inside brackets and braces.
            Token::Operator(mark) if !"\\^+|()[]{}".contains(mark) => Some(mark),
            _ => None,
        }
    }
}

impl Part {
    fn new(tokens: &[Token]) -> Result<Self, String> {
        if tokens == [Token::Star] {
            return Ok(Part::Any);
        }
        if let Some(name) = tokens.iter().map(Token::plain).collect() {
            return Ok(Part::Exactly(name));
        }
        check_cost(tokens)?;
        let mut expression = String::from("^(");
        for token in tokens {
            match *token {
                Token::Plain(mark) if mark.is_ascii_punctuation() && mark != '"' => {
                    expression.extend(['\\', mark]);
                }
                Token::Plain(character) | Token::Operator(character) => expression.push(character),
                Token::Star => expression += ".*",
                Token::AnyCharacter => expression.push('.'),
            }
        }
        // An operator may make the character before it optional, or give the one after a meaning.
        let has = |operator| tokens.contains(&Token::Operator(operator));
        let mut prefix: String = tokens.iter().map_while(Token::plain).collect();
        let mut suffix: Vec<char> = tokens.iter().rev().map_while(Token::plain).collect();
        if has('{') {
            prefix.pop();
        }
        if has('|') || has('\\') {
            (prefix, suffix) = Default::default();
        }
        let suffix = suffix.into_iter().rev().collect();
        Ok(Part::Like { expression: expression + ")$", prefix, suffix })
    }

    fn prefix(&self) -> &str {
        match self {
            Part::Any => "",
            Part::Exactly(prefix) | Part::Like { prefix, .. } => prefix,
        }
    }
}

/// The size of an expression with its repetitions written out, and its optional parts.
#[derive(Clone, Copy, Default)]
struct Cost {
    size: usize,
    optional: usize,
}

fn check_cost(tokens: &[Token]) -> Result<(), String> {
    let (mut total, mut atom, mut groups) = (Cost::default(), Cost::default(), Vec::new());
    for (at, token) in tokens.iter().enumerate() {
        let before = total;
        let is_at_edge = |token: Option<&Token>, edges: [char; 2]| {
            token.is_none_or(|token| edges.iter().any(|&edge| *token == Token::Operator(edge)))
        };
        total.size += 1;
        match token {
            Token::Star => total.optional += 1,
            Token::Operator('|') => {
                let has_empty_side = is_at_edge(tokens[..at].last(), ['(', '|'])
                    || is_at_edge(tokens.get(at + 1), [')', '|']);
                total.optional += usize::from(has_empty_side);
            }
            Token::Operator('(') => groups.push(before),
            Token::Operator('{') => {
                let bounds: String = tokens[at + 1..].iter().map_while(Token::plain).collect();
                let numbers = || bounds.split(',').filter_map(|n| n.parse::<u16>().ok());
                let [least, most] = [numbers().min(), numbers().max()].map(|n| n.unwrap_or(1));
                let copies = usize::from(most.saturating_sub(1));
                total.size += atom.size * copies;
                total.optional += atom.optional * copies + usize::from(most - least);
                total.optional += usize::from(least == 0);
            }
            _ => {}
        }
        let start = (*token == Token::Operator(')')).then(|| groups.pop()).flatten();
        let start = start.unwrap_or(before);
        atom = Cost { size: total.size - start.size, optional: total.optional - start.optional };
        if total.optional > MOST_OPTIONAL {
            return Err(format!("it has more than {MOST_OPTIONAL} wildcards and optional parts"));
        }
        if total.size > LONGEST {
            return Err(format!("with its repetitions it is longer than {LONGEST} characters"));
        }
    }
    Ok(())
}

/// Names in three orders, so that a pattern is tried only on those that begin or end as it does.
pub struct NameIndex {
    by_schema: Sorted,
    by_table: Sorted,
    by_table_backwards: Sorted,
}

struct Sorted(Vec<(String, usize)>);

impl Sorted {
    fn new(keys: impl Iterator<Item = String>) -> Self {
        let mut entries: Vec<_> = keys.zip(0..).collect();
        entries.sort_unstable();
        Self(entries)
    }

    fn range(&self, prefix: &str, is_whole: bool) -> Range<usize> {
        let start = self.0.partition_point(|(key, _)| key.as_str() < prefix);
        let fits = |key: &str| if is_whole { key == prefix } else { key.starts_with(prefix) };
        start..start + self.0[start..].partition_point(|(key, _)| fits(key))
    }

    fn candidates(&self, part: &Part) -> &[(String, usize)] {
        &self.0[self.range(part.prefix(), matches!(part, Part::Exactly(_)))]
    }
}

impl NameIndex {
    /// Takes each name as its schema and its table.
    pub fn new<'a>(names: impl Iterator<Item = (&'a str, &'a str)> + Clone) -> Self {
        let tables = names.clone().map(|(_, table)| table);
        Self {
            by_schema: Sorted::new(names.map(|(schema, _)| schema.into())),
            by_table: Sorted::new(tables.clone().map(String::from)),
            by_table_backwards: Sorted::new(tables.map(backwards)),
        }
    }

    /// The positions of all the names that the pattern matches, and maybe of others.
    pub fn candidates(&self, pattern: &Pattern) -> impl Iterator<Item = usize> {
        let mut choices = vec![self.by_table.candidates(&pattern.table)];
        choices.extend(pattern.schema.as_ref().map(|part| self.by_schema.candidates(part)));
        if let Part::Like { suffix, .. } = &pattern.table {
            let names = &self.by_table_backwards;
            choices.push(&names.0[names.range(&backwards(suffix), false)]);
        }
        let fewest = choices.into_iter().min_by_key(|choice| choice.len());
        fewest.into_iter().flatten().map(|(_, position)| *position)
    }
}

fn backwards(text: &str) -> String {
    text.chars().rev().collect()
}

#[cfg(test)]
mod tests;
