//! A disk, and shared memory, that really are full.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use crate::support::{BLOATED, Cluster, MANY_ROUNDS, Session, skip, wait_for};

/// A server in a mount namespace of its own, where one directory is a small tmpfs.
struct Cramped {
    cluster: Cluster,
    postmaster: Child,
    directory: PathBuf,
    kilobytes: u32,
}

impl Cramped {
    /// A relative `directory` is made beside the data directory. `None` where we may not mount.
    fn start(directory: &str, kilobytes: u32) -> Option<Cramped> {
        let mut cluster = Cluster::with(&["dynamic_shared_memory_type = posix"]);
        cluster.stop();
        let data = cluster.data();
        let (home, owner) = (data.parent().unwrap(), data.metadata().unwrap());
        let directory = home.join(directory);
        fs::create_dir_all(&directory).unwrap();

        let is_root = Path::new("/proc/self").metadata().is_ok_and(|me| me.uid() == 0);
        let (user, group) = (owner.uid(), owner.gid());
        let confined = || {
            let mut command = Command::new("unshare");
            command.current_dir(home).args(["--mount", "--propagation=private"]);
            if !is_root {
                command.args(["--map-current-user", "--keep-caps"]);
            }
            let options = format!("size={kilobytes}k,mode=700,uid={user},gid={group}");
            command.args([
                "sh",
                "-c",
                r#"mount -t tmpfs -o "$1" tmpfs "$2" && shift 2 && exec "$@""#,
            ]);
            command.args(["sh", &options]).arg(&directory);
            if is_root {
                command.args(["setpriv", "--clear-groups"]);
                command.args([format!("--reuid={user}"), format!("--regid={group}")]);
            }
            command
        };
        if !confined().arg("true").output().is_ok_and(|output| output.status.success()) {
            skip("this user may not mount a tmpfs in a private namespace");
            return None;
        }
        let mut server = confined();
        server.arg(cluster.tool("postgres").get_program()).arg("-D").arg(&data).arg("-k").arg(home);
        server.env_remove("PGPORT");
        server.stderr(File::options().append(true).open(home.join("log")).unwrap());
        let postmaster = server.spawn().unwrap();
        let cramped = Cramped { cluster, postmaster, directory, kilobytes };
        wait_for("the server to start", || {
            cramped.cluster.tool("pg_isready").output().unwrap().status.success().then_some(())
        });
        Some(cramped)
    }

    /// Only the server sees the tmpfs, so it does the filling.
    fn write(&self, db: &Session, file: &str, kilobytes: u32) -> bool {
        db.try_run(&format!(
            "COPY (SELECT repeat('x', 1023) FROM generate_series(1, {kilobytes})) TO '{}'",
            self.directory.join(file).display()
        ))
        .is_ok()
    }

    fn leave_free(&self, db: &Session, kilobytes: u32) {
        assert!(self.write(db, "filler", 0) && self.write(db, "reserve", kilobytes));
        assert!(!self.write(db, "filler", self.kilobytes + 1));
        assert!(self.write(db, "reserve", 0));
    }

    fn make_room(&self, db: &Session) {
        assert!(self.write(db, "filler", 0));
    }
}

impl Drop for Cramped {
    fn drop(&mut self) {
        let _ = self.cluster.tool("pg_ctl").args(["stop", "-W", "--mode=immediate"]).output();
        let _ = self.postmaster.wait();
    }
}

#[test]
fn a_full_disk_fails_the_run_and_the_next_one_finishes() {
    let Some(server) = Cramped::start("disk", 12 * 1024) else { return };
    let db = server.cluster.connect();
    db.run(&format!(
        "CREATE TABLESPACE small LOCATION '{}'; SET default_tablespace = small; {BLOATED}",
        server.directory.display()
    ));
    server.leave_free(&db, 0);
    // The first vacuum of a table has to make its visibility map.
    for workers in [0, 2] {
        assert_eq!(db.spawn_vacuum(&format!("'t', workers => {workers}")).error().code, "53100");
        db.assert_nothing_left();
        db.assert_intact("t");
    }
    server.make_room(&db);
    db.vacuum("'t', workers => 2");
    assert_eq!((db.stored("t"), db.stubs("t"), db.map_bits("t").0), (6400, 0, 240));
    db.assert_sound("t");
}

/// This needs no mount: a file size limit fails one backend's writes, except to the short log.
#[test]
fn a_failed_write_of_wal_is_recovered_from() {
    let mut cluster = Cluster::with(&["wal_buffers = 32kB", "wal_writer_delay = 10s"]);
    cluster.expect_alarms();
    let [db, bystander] = [(); 2].map(|()| cluster.connect());
    db.run(&format!("{BLOATED}; VACUUM t; DELETE FROM t WHERE id % 3 = 1"));
    bystander.flush_wal();
    // Otherwise it would be the making of the new segment that fails, and not a write to it.
    bystander.run("CREATE TABLE begins_the_segment ()");
    bystander
        .run(&format!("COPY (SELECT LIMIT 0) TO PROGRAM 'prlimit --pid {} --fsize=16384'", db.pid));
    db.spawn_vacuum("'t', workers => 0").error();
    wait_for("the crash", || bystander.try_run("SELECT").err());
    cluster.wait_until_up();
    assert!(cluster.log().contains("PANIC:  could not write to log file"), "{}", cluster.log());

    let db = cluster.connect();
    db.assert_intact("t");
    db.vacuum("'t', strategy => 'complete'");
    assert_eq!((db.stored("t"), db.stubs("t")), (3200, 0));
    db.assert_sound("t");
}

fn said(db: &Session, words: &str) -> bool {
    db.notices().iter().any(|notice| notice.message.contains(words))
}

#[test]
fn however_little_shared_memory_is_left_the_run_finishes() {
    let Some(server) = Cramped::start("/dev/shm", 8 * 1024) else { return };
    let admin = server.cluster.connect();
    admin.run(BLOATED);
    let mut went_alone = Vec::new();
    for kilobytes in (0..=640).step_by(64) {
        admin.run("UPDATE t SET k = k + 1 WHERE id % 50 = 1");
        let db = admin.another();
        server.leave_free(&admin, kilobytes);
        db.vacuum("'t', workers => 2, strategy => 'complete'");
        went_alone.push(said(&db, "without workers"));
        assert_eq!((admin.stored("t"), admin.stubs("t")), (6400, 0), "with {kilobytes} kB");
    }
    assert!(went_alone[0] && !went_alone[went_alone.len() - 1], "{went_alone:?}");
    admin.assert_sound("t");
}

#[test]
fn shared_memory_that_runs_out_during_the_scan_causes_more_rounds() {
    let Some(server) = Cramped::start("/dev/shm", 8 * 1024) else { return };
    let [db, admin] = [(); 2].map(|()| server.cluster.connect());
    db.run(MANY_ROUNDS);
    let held = db.hold_both_at("scan_page", "'t', workers => 1, maintenance_work_mem => '360kB'");
    server.leave_free(&admin, 0);
    assert!(held.release().row().int("index_rounds") > 1);
    assert!(said(&db, "more index rounds"));
    // Any session that has had workers keeps its row types in shared memory, so ask the other.
    assert_eq!((admin.stored("t"), admin.stubs("t")), (22_500, 0));
    admin.assert_nothing_left();
    admin.assert_sound("t");
}
