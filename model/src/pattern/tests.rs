use super::*;
use proptest::prelude::*;

fn expression(part: &Part) -> &str {
    let Part::Like { expression, .. } = part else { panic!("{part:?}") };
    expression
}

/// The slow, obvious meaning of `*` and `?`.
fn is_match(pattern: &[u8], name: &[u8]) -> bool {
    match pattern.split_first() {
        None => name.is_empty(),
        Some((b'*', rest)) => (0..=name.len()).any(|at| is_match(rest, &name[at..])),
        Some((&wanted, rest)) => (name.split_first())
            .is_some_and(|(&first, name)| [first, b'?'].contains(&wanted) && is_match(rest, name)),
    }
}

#[test]
fn wildcards_and_case_count_only_outside_quotes() {
    let Pattern { schema, table, .. } = Pattern::parse(r#" Shop?."A.""*"$_[0-9]** "#).unwrap();
    assert_eq!(expression(&schema.unwrap()), "^(shop.)$");
    assert_eq!(expression(&table), r#"^(A\."\*\$_[0-9].*)$"#);
    for bad in ["", "a.", ".a", "a.b.c.d", ".b.c", "a..c", "\"a", "\"\""] {
        assert!(Pattern::parse(bad).is_err(), "{bad}");
    }
}

#[test]
fn what_would_be_slow_to_compile_is_refused() {
    assert_eq!(Pattern::parse(&"*".repeat(1000)), Pattern::parse("*.*"));
    let names = (0..500).map(|n| format!("t{n}")).collect::<Vec<_>>().join("|");
    for good in [&names, "log_[0-9]{4}_[0-9]{1,2}", &"a*".repeat(64)] {
        assert!(Pattern::parse(good).is_ok(), "{good}");
    }
    let slow = [&"?*".repeat(65), &"(a|)".repeat(65), "((a{99}){99}){99}", "(a*){99}", "a{0,99}"];
    for bad in slow {
        assert!(Pattern::parse(bad).is_err(), "{bad}");
    }
}

#[test]
fn operators_narrow_the_names_only_where_that_is_certain() {
    let names = ["a", "ab", "ab1", "b", "b1"];
    let index = NameIndex::new(names.iter().map(|&name| ("s", name)));
    for (pattern, count) in [("ab", 1), ("ab{0}", 3), ("ab|b", 5), ("[ab]1", 2), (r"ab\d", 5)] {
        assert_eq!(index.candidates(&Pattern::parse(pattern).unwrap()).count(), count, "{pattern}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_quoted_name_stands_for_itself(name in "[ -~é]{1,12}") {
        let quoted = format!("\"{}\"", name.replace('"', "\"\""));
        let exactly = Pattern { database: None, schema: None, table: Part::Exactly(name.clone()) };
        prop_assert_eq!(Pattern::parse(&quoted), Ok(exactly));
        let pattern = Pattern::parse(&(quoted + "*")).unwrap();
        let whole = expression(&pattern.table);
        let (mut characters, mut literal) = (whole[2..whole.len() - 4].chars(), String::new());
        while let Some(character) = characters.next() {
            prop_assert!(!"^$.*+?()[]{}|".contains(character), "{:?}", pattern);
            literal.extend(if character == '\\' { characters.next() } else { Some(character) });
        }
        prop_assert_eq!(literal, name);
    }

    #[test]
    fn the_index_leaves_out_no_name_that_matches(
        names in prop::collection::vec(("[ab]{1,2}", "[ab]{1,4}"), 0..40),
        (schema, table) in ("[ab*?]{1,2}", "[ab*?]{1,4}"),
    ) {
        let index = NameIndex::new(names.iter().map(|(schema, table)| (&**schema, &**table)));
        let pattern = Pattern::parse(&format!("{schema}.{table}")).unwrap();
        let candidates: Vec<_> = index.candidates(&pattern).collect();
        for (at, name) in names.iter().enumerate() {
            let matches = is_match(schema.as_bytes(), name.0.as_bytes())
                && is_match(table.as_bytes(), name.1.as_bytes());
            prop_assert!(!matches || candidates.contains(&at));
        }
    }
}
