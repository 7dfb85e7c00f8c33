//! A running server with a data directory and a Unix socket of its own.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::LazyLock;

use super::power::Unsynced;
use super::stage::{STAGE, succeed};
use super::{Dice, Session, wait_for};

const SETTINGS: &[&str] = &[
    "listen_addresses = ''",
    "fsync = off",
    "autovacuum = off",
    "jit = off",
    "shared_buffers = 32MB",
    "max_connections = 30",
    "max_worker_processes = 16",
    "max_parallel_workers = 16",
    "max_parallel_workers_per_gather = 0",
    "max_prepared_transactions = 4",
    // A page that is being written out is pinned, and any vacuum then passes it by.
    "bgwriter_lru_maxpages = 0",
    "checkpoint_timeout = 1h",
    "max_wal_size = 1GB",
    "wal_keep_size = 1GB",
    "wal_init_zero = off",
    "wal_retrieve_retry_interval = 20ms",
    "log_checkpoints = off",
];

/// Lines of the server's log that fail any test.
const ALARMS: [&str; 8] = [
    "TRAP:",
    "PANIC:",
    "terminated by signal 6",
    "terminated by signal 11",
    " leak: ",
    "resource was not closed",
    "inconsistent page found",
    "still active",
];

/// A stopped cluster that the others are copied from.
static TEMPLATE: LazyLock<Cluster> = LazyLock::new(|| {
    let mut cluster = Cluster::unstarted(&STAGE.bin);
    succeed(
        cluster
            .tool("initdb")
            .args(["--no-sync", "--data-checksums", "--wal-segsize=1"])
            .args(["--no-locale", "--encoding=UTF8"])
            .args(["--auth=trust", "--username=postgres"]),
    );
    cluster.launch_with(SETTINGS);
    let db = cluster.connect();
    db.try_run(include_str!("oracle.sql")).unwrap();
    db.run("CREATE EXTENSION vacuum_ext; VACUUM FREEZE");
    cluster.stop();
    cluster
});

/// Database `postgres` has the extension, pageinspect, pg_visibility, pg_freespacemap and amcheck.
pub struct Cluster {
    bin: &'static Path,
    directory: PathBuf,
    postmaster: Option<Child>,
    alarms: Vec<&'static str>,
    unsynced: Option<Unsynced>,
}

impl Cluster {
    pub fn start() -> Cluster {
        Cluster::with(&[])
    }

    /// `settings` are lines of `postgresql.conf`.
    pub fn with(settings: &[&str]) -> Cluster {
        let mut cluster = TEMPLATE.copy();
        cluster.launch_with(settings);
        cluster
    }

    /// One that can [lose power](Self::lose_power). Its syncs are only noted, so they take no time.
    pub fn with_power_switch(settings: &[&str]) -> Cluster {
        let mut cluster = TEMPLATE.copy();
        cluster.unsynced = Some(Unsynced::new());
        cluster.launch_with(&[&["fsync = on"], settings].concat());
        cluster
    }

    pub fn without_checksums(settings: &[&str]) -> Cluster {
        let mut cluster = TEMPLATE.copy();
        succeed(cluster.tool("pg_checksums").args(["--disable", "--no-sync"]));
        cluster.launch_with(settings);
        cluster
    }

    /// With no page image to share, no version freezes a row before its age demands it.
    pub fn without_page_images() -> Cluster {
        Cluster::without_checksums(&["full_page_writes = off"])
    }

    /// A streaming standby.
    pub fn standby(&self, settings: &[&str]) -> Cluster {
        self.standby_from(&STAGE.bin, settings)
    }

    /// A streaming standby whose server does not have our library.
    pub fn stock_standby(&self, settings: &[&str]) -> Cluster {
        self.standby_from(&STAGE.stock_bin, settings)
    }

    fn standby_from(&self, bin: &'static Path, settings: &[&str]) -> Cluster {
        let mut standby = Cluster::unstarted(bin);
        succeed(
            self.tool("pg_basebackup")
                .args(["--checkpoint=fast", "--wal-method=fetch"])
                .args(["--write-recovery-conf", "--no-sync", "--no-manifest"])
                .arg("--pgdata")
                .arg(standby.data()),
        );
        standby.launch_with(settings);
        standby
    }

    /// Waits until this standby has replayed all that `primary` has written.
    #[track_caller]
    pub fn catch_up(&self, primary: &Cluster) {
        let end = primary.connect().flush_wal();
        self.connect().wait_until(&format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"));
    }

    /// A superuser's session.
    #[track_caller]
    pub fn connect(&self) -> Session {
        self.connect_to("postgres", "postgres")
    }

    #[track_caller]
    pub fn connect_to(&self, database: &str, role: &str) -> Session {
        Session::open(self.address(database, role)).expect("the server accepts connections")
    }

    fn address(&self, database: &str, role: &str) -> postgres::Config {
        let mut config = postgres::Config::new();
        config.host_path(&self.directory).dbname(database).user(role);
        config
    }

    /// Shuts down cleanly.
    pub fn stop(&mut self) {
        self.shut_down("fast");
    }

    /// Starts a stopped cluster with further settings, and waits until it accepts connections.
    pub fn launch_with(&mut self, settings: &[&str]) {
        let append = |path| File::options().create(true).append(true).open(path);
        let mut configuration = append(self.data().join("postgresql.conf")).unwrap();
        writeln!(configuration, "{}", settings.join("\n")).unwrap();
        let mut command = self.tool("postgres");
        command.arg("-k").arg(&self.directory);
        self.unsynced.iter().for_each(|unsynced| unsynced.watch(&mut command));
        command.stderr(append(self.directory.join("log")).unwrap());
        self.postmaster = Some(command.spawn().unwrap());
        self.wait_until_up();
    }

    /// A clean restart: shared buffers are cold, and a checkpoint is fresh.
    pub fn restart(&mut self) {
        self.stop();
        self.launch_with(&[]);
    }

    /// Loses shared buffers and unflushed WAL (see [`Session::flush_wal`]), then recovers.
    pub fn crash(&mut self) {
        self.shut_down("immediate");
        self.launch_with(&[]);
    }

    /// A crash that also drops and tears what was written and not synced. Returns the number of
    /// sectors that were lost.
    pub fn lose_power(&mut self, dice: &mut Dice) -> u64 {
        self.shut_down("immediate");
        let lost = self.unsynced.as_ref().expect("a power switch").lose(&self.data(), dice);
        self.launch_with(&[]);
        lost
    }

    /// Waits until the server accepts connections.
    pub fn wait_until_up(&mut self) {
        let address = self.address("postgres", "postgres");
        let postmaster = self.postmaster.as_mut().expect("a started cluster");
        wait_for("the server to start", || {
            assert_eq!(postmaster.try_wait().unwrap(), None, "the server exited");
            address.connect(postgres::NoTls).ok()
        });
    }

    /// One of the server's programs, such as `psql` or `pg_resetwal`, aimed at this cluster.
    pub fn tool(&self, name: &str) -> Command {
        let mut command = STAGE.command(self.bin.join(name));
        command.env("PGDATA", self.data()).env("PGHOST", &self.directory).env("PGUSER", "postgres");
        command
    }

    pub fn data(&self) -> PathBuf {
        self.directory.join("data")
    }

    pub fn log(&self) -> String {
        let bytes = fs::read(self.directory.join("log")).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// For tests that provoke a PANIC or the like: the log no longer fails the test.
    pub fn expect_alarms(&mut self) {
        self.alarms.clear();
    }

    /// A stopped copy of this stopped cluster.
    pub(super) fn copy(&self) -> Cluster {
        let copy = Cluster::unstarted(self.bin);
        succeed(STAGE.command("cp").arg("-Rp").args([self.data(), copy.data()]));
        copy
    }

    fn unstarted(bin: &'static Path) -> Cluster {
        let (directory, alarms) = (STAGE.directory(), ALARMS.to_vec());
        Cluster { bin, directory, postmaster: None, alarms, unsynced: None }
    }

    fn shut_down(&mut self, mode: &str) {
        if let Some(mut postmaster) = self.postmaster.take() {
            // This fails if the server has already exited, which serves as well.
            let mut pg_ctl = self.tool("pg_ctl");
            let _ = pg_ctl.args(["stop", "--no-wait", "--mode", mode]).output();
            postmaster.wait().unwrap();
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let log = self.log();
        self.shut_down("immediate");
        let _ = fs::remove_dir_all(&self.directory);
        if std::thread::panicking() {
            // A failed assertion's backtrace would push the assertion itself out of sight.
            let (frames, lines): (Vec<_>, Vec<_>) =
                log.lines().partition(|line| line.contains(")[0x"));
            let tail = &lines[lines.len().saturating_sub(40)..];
            eprintln!("The server's log ends:\n{}", tail.join("\n"));
            // The cluster is gone, so nothing else can explain an abort.
            let traps: Vec<_> = lines.iter().copied().filter(|l| l.starts_with("TRAP")).collect();
            if !traps.is_empty() {
                eprintln!("{}\n{}", traps.join("\n"), frames.join("\n"));
            }
        } else if let Some(alarm) = self.alarms.iter().find(|alarm| log.contains(**alarm)) {
            panic!("the server logged {alarm:?}:\n{log}");
        }
    }
}
