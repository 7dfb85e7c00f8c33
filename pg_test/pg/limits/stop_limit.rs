//! A server that refuses new transaction IDs, because wraparound is near.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::api::intercept::output;
use crate::support::{BLOATED, Cluster, wait_for};

/// The server stops three million short of wraparound. This XID begins a file of the commit log.
const NEXT_XID: u32 = (1 << 31) - (1 << 20);

struct Refusing(Cluster);

impl Refusing {
    fn start() -> Refusing {
        Self::after("SELECT")
    }

    fn after(statement: &str) -> Refusing {
        let mut cluster = Cluster::start();
        let db = cluster.connect();
        db.run(&format!("ALTER DATABASE template0 ALLOW_CONNECTIONS true; {BLOATED}; {statement}"));
        cluster.stop();
        output(cluster.tool("pg_resetwal").args(["-x", &NEXT_XID.to_string()]).arg(cluster.data()));
        // Autovacuum would come to the rescue first. Every process but our clients waits instead.
        let home = cluster.data().parent().unwrap().display().to_string();
        let (log, options) = (format!("{home}/rescue.log"), format!("-k '{home}'"));
        fs::write(cluster.data().join("postgresql.auto.conf"), "post_auth_delay = 2000\n").unwrap();
        output(cluster.tool("pg_ctl").args(["start", "-l", &log, "-o", &options]));
        let server = Refusing(cluster);
        let refusal = server.psql("INSERT INTO t VALUES (0)").output().unwrap().stderr;
        assert!(String::from_utf8_lossy(&refusal).contains("is not accepting commands"));
        server
    }

    fn client(&self, name: &str, options: &str) -> Command {
        let mut command = self.0.tool(name);
        command.env("PGOPTIONS", format!("-c post_auth_delay=0 {options}"));
        command
    }

    fn psql(&self, sql: &str) -> Command {
        let mut command = self.client("psql", "");
        command.args(["-XAtq", "-c", sql]);
        command
    }

    fn answer(&self, sql: &str) -> String {
        output(&mut self.psql(sql))
    }

    /// The launcher has its signals blocked while it waits, so it alone goes on waiting.
    fn let_workers_start(&self) {
        let is_launcher = |process: PathBuf| {
            let title = fs::read_to_string(process.join("cmdline")).unwrap_or_default();
            title.contains("autovacuum launcher")
                && fs::read_link(process.join("cwd")).is_ok_and(|cwd| cwd == self.0.data())
        };
        wait_for("the launcher", || {
            fs::read_dir("/proc").unwrap().flatten().find(|entry| is_launcher(entry.path()))
        });
        fs::write(self.0.data().join("postgresql.auto.conf"), "post_auth_delay = 0\n").unwrap();
        output(self.0.tool("pg_ctl").arg("reload"));
    }

    fn assert_rescued(&self) {
        let behind =
            format!("SELECT count(*) FROM pg_database WHERE datfrozenxid::text::int8 < {NEXT_XID}");
        assert_eq!(self.answer(&behind), "0\n");
        let check = "INSERT INTO t VALUES (0); SELECT count(*) FROM t; SELECT oracle.damage('t')";
        assert_eq!(self.answer(check), "6401\n");
    }
}

impl Drop for Refusing {
    fn drop(&mut self) {
        let _ = self.0.tool("pg_ctl").args(["stop", "--mode=immediate"]).output();
    }
}

#[test]
fn vacuumdb_with_pgoptions_rescues_it() {
    let server = Refusing::start();
    let ours = "-c session_preload_libraries=vacuum_ext -c vacuum_ext.intercept_vacuum=on";
    let said = output(server.client("vacuumdb", ours).args(["--all", "--jobs=2", "--verbose"]));
    assert!(said.contains("the failsafe is on for public.t:"), "{said}");
    server.assert_rescued();
}

#[test]
fn maintain_rescues_its_database_with_no_history_and_no_analyze() {
    let server = Refusing::start();
    let said = server.answer("CALL vacuum_ext.maintain()");
    assert!(said.contains("a table is not analyzed"), "{said}");
    let age = "SELECT age(datfrozenxid) FROM pg_database WHERE datname = 'postgres'";
    assert_eq!(server.answer(age), "0\n");
    for database in ["template0", "template1"] {
        output(server.client("vacuumdb", "").arg(database));
    }
    server.assert_rescued();
}

#[test]
fn one_job_rescues_every_database() {
    let server = Refusing::start();
    server.let_workers_start();
    server.answer("SELECT * FROM vacuum_ext.blockers()");
    let said = server.answer(
        "CALL vacuum_ext.maintain(databases => '{*}', jobs => 2, cost_delay_ms => 0,
             yield_to_locks => false, truncate => false, and_analyze => false)",
    );
    assert!(said.contains("the failsafe is on for public.t:"), "{said}");
    server.assert_rescued();
    let alerts = "SELECT count(*) FROM vacuum_ext.health() WHERE severity <> 'ok' AND check_name <> 'autovacuum'";
    assert_eq!(server.answer(alerts), "0\n");
}

#[test]
fn the_launcher_rescues_every_database() {
    let server = Refusing::after("SELECT vacuum_ext.start()");
    server.let_workers_start();
    server.answer("SELECT vacuum_ext.resume()");
    let behind =
        format!("SELECT count(*) FROM pg_database WHERE datfrozenxid::text::int8 < {NEXT_XID}");
    wait_for("the rescue", || (server.answer(&behind) == "0\n").then_some(()));
    server.assert_rescued();
}
