//! Turns a pattern of names, as psql's `\dt` takes it, into regular expressions.

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// `None` stands for the search path.
    pub schema: Option<String>,
    pub table: String,
}

impl Pattern {
    /// `Err` says what is wrong with it.
    pub fn parse(pattern: &str) -> Result<Pattern, &'static str> {
        let pattern = if pattern == "*" { "*.*" } else { pattern };
        let (mut parts, mut part, mut is_quoted) = (Vec::new(), String::new(), false);
        let mut characters = pattern.chars().peekable();
        while let Some(character) = characters.next() {
            match character {
                '"' if is_quoted && characters.next_if_eq(&'"').is_some() => part.push('"'),
                '"' => is_quoted = !is_quoted,
                _ if character == '$' || (is_quoted && character.is_ascii_punctuation()) => {
                    part.extend(['\\', character]);
                }
                _ if is_quoted => part.push(character),
                '.' => parts.push(std::mem::take(&mut part)),
                '*' => part.push_str(".*"),
                '?' => part.push('.'),
                _ => part.push(character.to_ascii_lowercase()),
            }
        }
        if is_quoted {
            return Err("a double quote is not closed");
        }
        if parts.len() > 1 {
            return Err("it has more than a schema and a table");
        }
        if part.is_empty() || parts.iter().any(String::is_empty) {
            return Err("a name in it is empty");
        }
        let whole = |part: String| format!("^({part})$");
        Ok(Pattern { schema: parts.pop().map(whole), table: whole(part) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn wildcards_and_case_count_only_outside_quotes() {
        let Pattern { schema, table } = Pattern::parse(r#"Shop?."A.""*"$_[0-9]*"#).unwrap();
        assert_eq!((&*schema.unwrap(), &*table), ("^(shop.)$", r#"^(A\."\*\$_[0-9].*)$"#));
        for bad in ["", "a.", ".a", "a.b.c", "\"a", "\"\""] {
            assert!(Pattern::parse(bad).is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn a_quoted_name_stands_for_itself(name in "[ -~é]{1,12}") {
            let pattern = Pattern::parse(&format!("\"{}\"", name.replace('"', "\"\""))).unwrap();
            let mut characters = pattern.table[2..pattern.table.len() - 2].chars();
            let mut literal = String::new();
            while let Some(character) = characters.next() {
                prop_assert!(!"^$.*+?()[]{}|".contains(character), "{:?}", pattern);
                literal.extend(if character == '\\' { characters.next() } else { Some(character) });
            }
            prop_assert_eq!((pattern.schema, literal), (None, name));
        }
    }
}
