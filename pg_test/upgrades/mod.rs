//! The SQL objects across versions and dumps. `scripts/test-upgrade` covers `pg_upgrade`.
//!
//! `versions/V.txt` describes the objects of version V. `versions/V.sql` is its install script as
//! it was released. `VACUUM_EXT_SNAPSHOT=update` writes the first, and `=release` both.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::support::{BLOATED, Cluster, Session};

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn versions() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("pg_test/upgrades/versions")
}

fn describe(db: &Session) -> String {
    db.column(include_str!("describe.sql")).join("\n") + "\n"
}

/// The lines that only one description has, or a note that their order differs.
fn differences(old: &str, new: &str) -> Vec<String> {
    let facts = |description: &str| {
        let mut object = "";
        let mut facts = Vec::new();
        for line in description.lines() {
            match line.strip_prefix("    ") {
                Some(fact) => facts.push(format!("{object}: {fact}")),
                None => object = line,
            }
        }
        facts
    };
    let (old, new) = (facts(old), facts(new));
    let gone = old.iter().filter(|fact| !new.contains(fact)).map(|fact| format!("- {fact}"));
    let come = new.iter().filter(|fact| !old.contains(fact)).map(|fact| format!("+ {fact}"));
    let changes: Vec<_> = gone.chain(come).collect();
    if changes.is_empty() && old != new {
        vec!["columns are in another order".into()]
    } else {
        changes
    }
}

/// A script's place in this test run's private copy of the server.
fn script_path(db: &Session, versions: &str) -> PathBuf {
    let share = db.text("SELECT setting FROM pg_config WHERE name = 'SHAREDIR'");
    Path::new(&share).join(format!("extension/vacuum_ext--{versions}.sql"))
}

/// This build's install script, less what only test builds have.
fn install_script(db: &Session) -> String {
    let script = fs::read_to_string(script_path(db, VERSION)).unwrap();
    let blocks = script.split_inclusive("/* </end connected objects> */");
    blocks.filter(|block| !block.contains("-- src/pg/tests.rs")).collect()
}

/// How a database that has `script` installed as `version` differs from a new one after updating.
fn after_update(cluster: &Cluster, version: &str, script: &str) -> Vec<String> {
    let fresh = cluster.connect();
    // There is no update from a version to itself: its released script must still be right.
    let label = if version == VERSION { "released" } else { version };
    fs::write(script_path(&fresh, label), script).unwrap();
    fresh.run("DROP DATABASE IF EXISTS old WITH (FORCE); CREATE DATABASE old");
    let old = cluster.connect_to("old", "postgres");
    old.run(&format!("CREATE EXTENSION vacuum_ext VERSION '{label}'"));
    if version != VERSION
        && let Err(error) = old.try_run("ALTER EXTENSION vacuum_ext UPDATE")
    {
        return vec![error.message];
    }
    differences(&describe(&old), &describe(&fresh))
}

#[test]
fn the_objects_are_those_of_the_snapshot() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    let [snapshot, released] =
        ["txt", "sql"].map(|end| versions().join(format!("{VERSION}.{end}")));
    if let Ok(action) = env::var("VACUUM_EXT_SNAPSHOT") {
        assert!(action == "update" || action == "release", "give update or release, not {action}");
        assert!(!released.exists(), "{VERSION} is released: raise the version in Cargo.toml");
        fs::write(&snapshot, describe(&db)).unwrap();
        if action == "release" {
            fs::write(released, install_script(&db)).unwrap();
        }
    }
    let changes = differences(&fs::read_to_string(snapshot).unwrap_or_default(), &describe(&db));
    assert!(
        changes.is_empty(),
        "{}\nIf this is meant, run: VACUUM_EXT_SNAPSHOT=update make test TEST=snapshot",
        changes.join("\n")
    );
}

#[test]
fn every_released_version_updates_to_the_objects_of_a_new_install() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    // First that the check can fail, with a made-up release that lacks a grant.
    let unchanged = install_script(&db);
    let lacking = format!("{unchanged}\nREVOKE SELECT ON vacuum_ext.history FROM PUBLIC;");
    let grant = ["+ view vacuum_ext.history: grant SELECT to public"];
    assert_eq!(after_update(&cluster, VERSION, &lacking), grant);
    assert!(after_update(&cluster, "made_up", &lacking)[0].contains("no update path"));
    let update = script_path(&db, &format!("made_up--{VERSION}"));
    fs::write(&update, "").unwrap();
    assert_eq!(after_update(&cluster, "made_up", &lacking), grant);
    fs::write(&update, "GRANT SELECT ON vacuum_ext.history TO PUBLIC").unwrap();
    assert_eq!(after_update(&cluster, "made_up", &lacking), [""; 0]);

    let files = fs::read_dir(versions()).unwrap().map(|entry| entry.unwrap().path());
    for script in files.filter(|path| path.extension().is_some_and(|end| end == "sql")) {
        let version = script.file_stem().unwrap().to_str().unwrap();
        let changes = after_update(&cluster, version, &fs::read_to_string(&script).unwrap());
        assert!(
            changes.is_empty(),
            "{}\n{version} is released: raise the version, and add sql/vacuum_ext--OLD--NEW.sql",
            changes.join("\n")
        );
    }
}

#[test]
fn an_update_keeps_who_granted_a_right() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    fs::write(script_path(&db, "0.1.0"), include_str!("versions/0.1.0.sql")).unwrap();
    db.run(
        "DROP EXTENSION vacuum_ext; CREATE EXTENSION vacuum_ext VERSION '0.1.0';
         CREATE ROLE ann; CREATE ROLE bob; REVOKE ALL ON ROUTINE vacuum_ext.maintain FROM PUBLIC;
         GRANT EXECUTE ON ROUTINE vacuum_ext.maintain TO ann WITH GRANT OPTION;
         SET ROLE ann; GRANT EXECUTE ON ROUTINE vacuum_ext.maintain TO bob; RESET ROLE;
         ALTER EXTENSION vacuum_ext UPDATE",
    );
    let may = "SELECT has_function_privilege('bob', 'vacuum_ext.maintain'::regproc, 'EXECUTE')";
    assert!(db.is(may));
    db.run("REVOKE ALL ON ROUTINE vacuum_ext.maintain FROM ann CASCADE");
    assert!(!db.is(may));
    db.run("DROP ROLE ann, bob");
}

/// `history.rs` has the dump of an ordinary role.
#[test]
fn a_dump_restores_the_extension_and_views_on_it_but_no_saved_state() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(&format!(
        "{BLOATED}; CALL vacuum_ext.run('t'); CREATE DATABASE restored;
         CREATE VIEW tidy AS SELECT outcome FROM vacuum_ext.vacuum('t', workers => 1);
         CREATE VIEW runs AS SELECT count(*) FROM vacuum_ext.history;
         CREATE TABLE reports OF vacuum_ext.report"
    ));
    assert_eq!(
        (db.int("TABLE runs"), db.int("SELECT count(*) FROM vacuum_ext.state_rows")),
        (2, 2)
    );
    let dump = cluster.data().with_file_name("dump");
    for (tool, arguments) in [
        ("pg_dump", &["--format=custom", "--exclude-schema=oracle", "--no-sync", "--file"][..]),
        ("pg_restore", &["--exit-on-error", "--dbname=restored"]),
    ] {
        let output = cluster.tool(tool).args(arguments).arg(&dump).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
    let restored = cluster.connect_to("restored", "postgres");
    assert_eq!(differences(&describe(&db), &describe(&restored)), [""; 0]);
    assert_eq!(restored.int("SELECT count(*) FROM vacuum_ext.state_rows"), 0);
    assert_eq!(restored.int("TABLE runs"), 0);
    assert_eq!(restored.column("TABLE tidy"), ["done", "done"]);
    assert_eq!(restored.int("TABLE runs"), 2);
}
