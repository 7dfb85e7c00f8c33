//! The manual: its examples run, and it covers everything that the extension creates.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use crate::support::{Cluster, Session};

const ORDERS: &str = "
    CREATE TABLE orders (id bigint PRIMARY KEY, customer int, status text, note text);
    INSERT INTO orders SELECT i, i % 50, 'open', '' FROM generate_series(1, 5000) i;
    CREATE INDEX ON orders (customer);
    DELETE FROM orders WHERE id % 4 = 0";

const OTHER_PAGES: [&str; 9] = [
    "README.md",
    "CONTRIBUTING.md",
    "CHANGELOG.md",
    "model/README.md",
    "pg_test/README.md",
    "src/README.md",
    "src/engine/README.md",
    "src/health/README.md",
    "src/jobs/shrink/README.md",
];

/// By path from the top of the project.
fn pages() -> BTreeMap<String, String> {
    let top = Path::new(env!("CARGO_MANIFEST_DIR"));
    let docs = std::fs::read_dir(top.join("docs")).unwrap();
    let docs = docs.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    (docs.filter(|path| path.ends_with(".md")).chain(OTHER_PAGES.map(String::from)))
        .map(|path| (path.clone(), std::fs::read_to_string(top.join(path)).unwrap()))
        .collect()
}

/// The language and the text of each fenced block.
fn blocks(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'))
}

/// Each `sql` block, and what was typed in each `psql` transcript.
fn examples(page: &str) -> Vec<String> {
    let typed = |transcript: &str| -> String {
        let lines = transcript.lines();
        let typed = lines.filter_map(|line| line.strip_prefix("=# ").or(line.strip_prefix("-# ")));
        typed.map(|line| format!("{line}\n")).collect()
    };
    blocks(page)
        .filter_map(|block| match block {
            ("sql", script) => Some(script.into()),
            ("psql", transcript) => Some(typed(transcript)),
            _ => None,
        })
        .collect()
}

/// The name and the command of the pg_cron job that an example schedules.
fn job_of(example: &str) -> Option<(&str, &str)> {
    let (_, call) = example.split_once("cron.schedule")?;
    Some((call.split('\'').nth(1).unwrap(), call.split("$$").nth(1).unwrap()))
}

#[test]
fn every_example_runs() {
    let mut cluster = Cluster::start();
    let has_cron = cluster
        .connect()
        .is("SELECT count(*) = 1 FROM pg_available_extensions WHERE name = 'pg_cron'");
    if has_cron {
        cluster.stop();
        cluster.launch_with(&["shared_preload_libraries = pg_cron"]);
        cluster.connect().run("CREATE EXTENSION pg_cron; CREATE DATABASE shop");
    }
    let mut ran = 0;
    for (path, page) in pages() {
        let db = cluster.connect();
        db.run("DROP TABLE IF EXISTS orders");
        db.run(ORDERS);
        for example in examples(&page) {
            if let Some((_, command)) = job_of(&example) {
                db.run(command);
                if !has_cron {
                    println!("did not schedule a job of {path}: this server has no pg_cron");
                    continue;
                }
            }
            if example.contains("CREATE EXTENSION vacuum_ext") {
                db.run("DROP EXTENSION vacuum_ext");
            }
            println!("{path}:\n{example}");
            db.run(&example);
            // Its runs would take the tables from the next examples.
            if example.contains("vacuum_ext.start(") {
                db.run("SELECT vacuum_ext.stop()");
            }
            if example.starts_with("DROP EXTENSION") {
                db.run("CREATE EXTENSION vacuum_ext");
            }
            ran += 1;
        }
    }
    assert!(ran >= 20, "only {ran} examples were found");
}

#[test]
fn no_example_replaces_the_job_of_another() {
    let examples: Vec<_> = pages().values().flat_map(|page| examples(page)).collect();
    let mut commands = BTreeMap::new();
    for (name, command) in examples.iter().filter_map(|example| job_of(example)) {
        assert_eq!(*commands.entry(name).or_insert(command), command, "two jobs are called {name}");
    }
    assert!(commands.len() >= 2);
}

/// A `make` target is only looked up, since most of them run these tests.
#[test]
fn every_shell_example_runs() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(ORDERS);
    let path = format!(
        "{}:{}",
        db.text("SELECT setting FROM pg_config WHERE name = 'BINDIR'"),
        std::env::var("PATH").unwrap()
    );
    for page in pages().values() {
        for (_, script) in blocks(page).filter(|(language, _)| *language == "sh") {
            let mut shell = cluster.tool("/bin/sh");
            if script.starts_with("make") {
                shell = Command::new("/bin/sh");
                shell.current_dir(env!("CARGO_MANIFEST_DIR")).env("MAKEFLAGS", "n");
            }
            let output = shell
                .env("PATH", &path)
                .args(["-ec", &script.replace("sudo ", "")])
                .output()
                .unwrap();
            assert!(output.status.success(), "{script}{output:?}");
        }
    }
    assert!(db.is("SELECT count(*) = 1 FROM vacuum_ext.history WHERE relid = 'orders'::regclass"));
}

/// Schema `tests` is in test builds only.
const MEMBERS: &str = "
    SELECT classid, objid FROM pg_depend
    WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'vacuum_ext')
      AND (pg_identify_object(classid, objid, 0)).identity !~ '^tests'";

#[test]
fn every_object_has_a_comment() {
    let cluster = Cluster::start();
    // An array type and a table's row type go by the comment of what they belong to.
    let rows = cluster.connect().rows(&format!(
        "SELECT pg_describe_object(classid, objid, 0) AS object,
                obj_description(objid, classid::regclass::text) AS comment
         FROM ({MEMBERS}) m
         WHERE NOT EXISTS (SELECT FROM pg_depend d
                           WHERE (d.classid, d.objid, d.deptype) = (m.classid, m.objid, 'i'))"
    ));
    assert!(rows.len() > 15);
    let bare = rows.iter().filter(|row| row.get("comment").is_none());
    assert_eq!(bare.map(|row| row.text("object")).collect::<Vec<_>>(), [""; 0]);
}

/// Each routine and view that anybody may use, with its arguments and columns.
fn public_names(db: &Session) -> Vec<(String, String)> {
    let rows = db.rows(&format!(
        "WITH member AS ({MEMBERS}),
         object AS (
             SELECT proname AS name, proargnames AS arguments, typrelid AS shape
             FROM member JOIN pg_proc p ON p.oid = objid JOIN pg_type t ON t.oid = prorettype
             WHERE classid = 'pg_proc'::regclass AND has_function_privilege('public', p.oid, 'EXECUTE')
             UNION ALL
             SELECT relname, NULL, c.oid FROM member JOIN pg_class c ON c.oid = objid
             WHERE classid = 'pg_class'::regclass AND relkind <> 'c'
               AND has_table_privilege('public', c.oid, 'SELECT'))
         SELECT name, word FROM object, unnest(name::text || arguments || ARRAY(
             SELECT attname::text FROM pg_attribute WHERE attrelid = shape AND attnum > 0)) word"
    ));
    rows.iter().map(|row| (row.text("name").into(), row.text("word").into())).collect()
}

#[test]
fn every_name_is_in_the_reference() {
    let (cluster, pages) = (Cluster::start(), pages());
    let (db, reference) = (cluster.connect(), &pages["docs/reference.md"]);
    let mut missing = Vec::new();
    for (object, word) in public_names(&db) {
        // The reference links each object to its page. What objects share is in the reference.
        let link = reference.split_once(&format!("[`{object}`](")).map(|(_, rest)| rest);
        let page = link.map(|link| link.split(['#', ')']).next().unwrap());
        let page = page.map(|page| pages.get(&format!("docs/{page}")).unwrap_or(reference));
        let quoted = format!("`{word}`");
        if !page.is_some_and(|page| page.contains(&quoted) || reference.contains(&quoted)) {
            missing.push(format!("{object}: {word}"));
        }
    }
    db.run("LOAD 'vacuum_ext'");
    // Injection points are in test builds only.
    let settings = db.column(
        "SELECT name FROM pg_settings WHERE name ~ '^vacuum_ext[.]' AND name <> 'vacuum_ext.inject'",
    );
    assert!(!settings.is_empty());
    missing
        .extend(settings.into_iter().filter(|name| !reference.contains(&format!("| `{name}` |"))));
    assert_eq!(missing, [""; 0]);
}

#[test]
fn every_link_leads_somewhere() {
    let top = Path::new(env!("CARGO_MANIFEST_DIR"));
    let anchor = |heading: &str| -> String {
        let kept = heading.chars().filter(|&c| c.is_alphanumeric() || " _-".contains(c));
        kept.collect::<String>().trim().to_lowercase().replace(' ', "-")
    };
    let mut broken = Vec::new();
    for (path, page) in pages() {
        let links = page.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
            let here = top.join(&path);
            let target = if file.is_empty() { here } else { here.with_file_name(file) };
            let text = std::fs::read_to_string(&target).unwrap_or_default();
            let mut headings = text.lines().filter(|line| line.starts_with('#'));
            if !target.exists() || !(fragment.is_empty() || headings.any(|h| anchor(h) == fragment))
            {
                broken.push(format!("{path}: {link}"));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
