//! The SQL objects across versions and dumps. `scripts/test-upgrade` covers `pg_upgrade`.
//!
//! `versions/V.txt` describes the objects of version V. `versions/V.sql` is its install script as
//! it was released. `VACUUM_EXT_SNAPSHOT=update` writes the first, and `=release` both.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::support::{BLOATED, Cluster, Session};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const UPDATE: &str = "ALTER EXTENSION vacuum_ext UPDATE";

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
        && let Err(error) = old.try_run(UPDATE)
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

/// Replaces the extension with a release, which then runs on this build's library.
fn install_release(db: &Session, version: &str) {
    fs::copy(versions().join(format!("{version}.sql")), script_path(db, version)).unwrap();
    db.run(&format!(
        "DROP EXTENSION IF EXISTS vacuum_ext; CREATE EXTENSION vacuum_ext VERSION '{version}'"
    ));
}

/// Into the database `restored`.
fn dump_and_restore(cluster: &Cluster) -> Session {
    cluster.connect().run("CREATE DATABASE restored");
    let dump = cluster.data().with_file_name("dump");
    for (tool, arguments) in [
        ("pg_dump", &["--format=custom", "--exclude-schema=oracle", "--no-sync", "--file"][..]),
        ("pg_restore", &["--exit-on-error", "--dbname=restored"]),
    ] {
        let output = cluster.tool(tool).args(arguments).arg(&dump).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
    cluster.connect_to("restored", "postgres")
}

#[test]
fn an_update_keeps_the_owner_the_rights_and_who_granted_them() {
    for (version, routine) in [("0.1.0", "maintain"), ("0.1.0", "vacuum"), ("0.2.0", "shrink")] {
        let cluster = Cluster::start();
        let (db, routine) = (cluster.connect(), format!("vacuum_ext.{routine}"));
        install_release(&db, version);
        // Bob's entry comes before the one that lets Ann grant it.
        db.run(&format!(
            r#"CREATE ROLE ann; CREATE ROLE "Bob B"; CREATE ROLE cid; CREATE ROLE dan;
             CREATE ROLE updater SUPERUSER; REVOKE ALL ON ROUTINE {routine} FROM PUBLIC;
             GRANT EXECUTE ON ROUTINE {routine} TO ann, cid WITH GRANT OPTION;
             SET ROLE ann; GRANT EXECUTE ON ROUTINE {routine} TO "Bob B";
             SET ROLE cid; GRANT EXECUTE ON ROUTINE {routine} TO ann WITH GRANT OPTION;
             RESET ROLE; REVOKE ALL ON ROUTINE {routine} FROM ann;
             ALTER DEFAULT PRIVILEGES FOR ROLE updater GRANT ALL ON FUNCTIONS TO dan"#
        ));
        let rights = format!(
            "SELECT (proowner::regrole, item)::text FROM pg_proc, unnest(proacl) item
             WHERE oid = '{routine}'::regproc ORDER BY 1"
        );
        let may = |role: &str, routine: &str| {
            db.is(&format!(
                "SELECT has_function_privilege('{role}', '{routine}'::regproc, 'EXECUTE')"
            ))
        };
        let before = db.column(&rights);
        db.run(&format!("SET ROLE updater; {UPDATE}; RESET ROLE"));
        assert!(db.notices().is_empty());
        assert_eq!(db.column(&rights), before);
        assert!(!may("dan", "vacuum_ext.reset_history") && !may("dan", "vacuum_ext.databases"));
        let restored = dump_and_restore(&cluster);
        assert_eq!(restored.column(&rights), before);

        db.run(&format!("REVOKE ALL ON ROUTINE {routine} FROM cid CASCADE"));
        assert!(!may("Bob B", &routine));
        db.run(
            r#"DROP DATABASE restored WITH (FORCE); DROP ROLE ann, "Bob B", cid;
             REASSIGN OWNED BY updater TO postgres; DROP OWNED BY updater; DROP OWNED BY dan;
             DROP ROLE updater, dan"#,
        );
        // A record of initial rights that names a dropped role would break this.
        dump_and_restore(&cluster);
    }
}

#[test]
fn an_update_says_which_rights_it_cannot_keep() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    install_release(&db, "0.2.0");
    db.run(&format!(
        "CREATE ROLE ann; CREATE ROLE bob; GRANT TRUNCATE ON vacuum_ext.saved_history TO bob;
         REVOKE ALL ON ROUTINE vacuum_ext.shrink FROM PUBLIC;
         GRANT EXECUTE ON ROUTINE vacuum_ext.shrink TO ann WITH GRANT OPTION;
         SET ROLE ann; GRANT EXECUTE ON ROUTINE vacuum_ext.shrink TO bob; RESET ROLE;
         REVOKE USAGE ON SCHEMA vacuum_ext FROM PUBLIC; {UPDATE}"
    ));
    let said = db.notices();
    assert!(said.len() == 2 && said[0].message.ends_with("ends for bob"), "{said:?}");
    assert!(said[1].message.contains("vacuum_ext.shrink now count as granted by its owner"));
    let may = "SELECT has_function_privilege('bob', name::regproc, 'EXECUTE')
               FROM unnest('{vacuum_ext.shrink, vacuum_ext.reset_history}'::text[]) name";
    assert_eq!(db.column(may), ["t", "f"]);
}

#[test]
fn a_view_over_what_goes_stops_the_update_with_a_hint() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    for (version, source, instead) in [
        ("0.1.0", "vacuum('pg_am')", "over vacuum_ext.vacuum."),
        ("0.1.0", "explain('pg_am')", "over vacuum_ext.explain."),
        ("0.1.0", "saved_history", "over vacuum_ext.history"),
        ("0.2.0", "vacuum_0_1_0('pg_am')", "over vacuum_ext.vacuum."),
        ("0.2.0", "explain_0_1_0('pg_am')", "over vacuum_ext.explain."),
        ("0.2.0", "saved_state", "over vacuum_ext.history"),
    ] {
        install_release(&db, version);
        db.run(&format!("CREATE VIEW mine AS SELECT * FROM vacuum_ext.{source}"));
        let error = db.error(UPDATE);
        assert_eq!(error.code, "2BP01", "{error:?}");
        assert!(
            error.detail.contains("view public.mine") && error.hint.contains(instead),
            "{error:?}"
        );
        db.run(&format!("DROP VIEW mine; {UPDATE}"));
    }
}

#[test]
fn under_older_sql_each_call_vacuums_and_warns_once() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    let assert_warned = |about: &str, call: &str| {
        let said = db.notices();
        assert!(said.len() == 1 && said[0].message.contains(about), "{call}: {said:?}");
        assert!(said[0].severity == "WARNING" && said[0].hint.contains(UPDATE));
    };
    for version in ["0.1.0", "0.2.0"] {
        install_release(&db, version);
        for call in [
            "SELECT vacuum_ext.vacuum('t')",
            "CALL vacuum_ext.run('t', workers => 1)",
            "CALL vacuum_ext.maintain(tables => '{t}')",
            "SET vacuum_ext.intercept_vacuum = on; VACUUM t; RESET vacuum_ext.intercept_vacuum",
        ] {
            db.run(&format!("{BLOATED}; {call}"));
            assert_warned(&format!("from {version} to {VERSION} is due"), call);
            let rows =
                db.int("SELECT count(*) FROM vacuum_ext.history WHERE relid = 't'::regclass");
            assert_eq!((db.stored("t"), rows), (6400, 0), "{call}");
            db.run("DROP TABLE t");
        }
    }
    db.run(&format!("{UPDATE}; CREATE DATABASE other"));
    let other = cluster.connect_to("other", "postgres");
    for version in ["0.1.0", "0.2.0"] {
        install_release(&other, version);
        other.run(&format!("DROP TABLE IF EXISTS t; {BLOATED}"));
        let call = "CALL vacuum_ext.maintain(tables => '{t}', databases => '{other}', jobs => 2)";
        db.run(call);
        assert_warned("is due in other", call);
        assert!(other.is("SELECT pg_stat_get_vacuum_count('t'::regclass) = 1"));
    }
}

/// It searches the scripts' words, those inside strings included.
#[test]
fn health_says_that_the_update_is_due() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    install_release(&db, "0.2.0");
    let recording = "SELECT * FROM vacuum_ext.health() WHERE check_name = 'recording'";
    let finding = db.row(recording);
    assert_eq!(finding.text("severity"), "warning");
    db.rows(finding.text("remedy"));
    assert_eq!(
        db.text("SELECT extversion FROM pg_extension WHERE extname = 'vacuum_ext'"),
        env!("CARGO_PKG_VERSION")
    );
    assert_eq!(db.row(recording).text("severity"), "ok");
}

#[test]
fn no_script_writes_to_a_catalog() {
    let writes = |script: &str| {
        let lines = script.lines().map(|line| line.split("--").next().unwrap().to_lowercase());
        let text = Vec::from_iter(lines).join(" ");
        let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
        let words: Vec<_> =
            words.filter(|word| !["", "from", "into", "only", "table"].contains(word)).collect();
        let verbs = ["insert", "update", "delete", "merge", "truncate", "copy"];
        words.windows(2).any(|pair| verbs.contains(&pair[0]) && pair[1].starts_with("pg_"))
    };
    assert!(writes("EXECUTE 'DELETE FROM\n ONLY pg_catalog.pg_init_privs'"));
    assert!(writes(r#"update "pg_proc" SET proacl = NULL"#));
    let scripts = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("sql")).unwrap();
    for path in scripts.map(|entry| entry.unwrap().path()) {
        assert!(!writes(&fs::read_to_string(&path).unwrap()), "{}", path.display());
    }
}

/// `history.rs` has the dump of an ordinary role.
#[test]
fn a_dump_restores_the_extension_and_views_on_it_but_no_saved_state() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(&format!(
        "{BLOATED}; CALL vacuum_ext.run('t');
         CREATE VIEW tidy AS SELECT outcome FROM vacuum_ext.vacuum('t', workers => 1);
         CREATE VIEW runs AS SELECT count(*) FROM vacuum_ext.history;
         CREATE TABLE reports OF vacuum_ext.report"
    ));
    assert_eq!(
        (db.int("TABLE runs"), db.int("SELECT count(*) FROM vacuum_ext.state_rows")),
        (2, 2)
    );
    let restored = dump_and_restore(&cluster);
    assert_eq!(differences(&describe(&db), &describe(&restored)), [""; 0]);
    assert_eq!(restored.int("SELECT count(*) FROM vacuum_ext.state_rows"), 0);
    assert_eq!(restored.int("TABLE runs"), 0);
    assert_eq!(restored.column("TABLE tidy"), ["done", "done"]);
    assert_eq!(restored.int("TABLE runs"), 2);
}
