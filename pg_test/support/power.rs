//! A power loss: of the writes that were not synced, each sector may or may not have reached the disk.

#[expect(dead_code, reason = "the library writes the journals")]
#[path = "../power_loss/src/journal.rs"]
mod journal;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::Dice;
use super::stage::{STAGE, cargo, succeed};
use journal::Entry;

const SECTOR: usize = 512;

/// Where the servers' user can read it.
static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let build = ["build", "--locked", "--package", "vacuum_ext_power_loss", "--target-dir"];
    succeed(cargo().args(build).arg(target));
    let library = STAGE.directory().join("power_loss.so");
    fs::copy(target.join("debug/libvacuum_ext_power_loss.so"), &library).unwrap();
    library
});

/// The journals of one server's files.
pub struct Unsynced(PathBuf);

impl Unsynced {
    pub fn new() -> Unsynced {
        Unsynced(STAGE.directory())
    }

    pub fn watch(&self, server: &mut Command) {
        server.env("LD_PRELOAD", &*LIBRARY).env(journal::DIRECTORY, &self.0);
    }

    /// The server has stopped. Returns the number of sectors that were put back.
    pub fn lose(&self, data: &Path, dice: &mut Dice) -> u64 {
        let lost = self.lose_under(data, dice);
        for journal in fs::read_dir(&self.0).unwrap() {
            fs::remove_file(journal.unwrap().path()).unwrap();
        }
        lost
    }

    fn lose_under(&self, path: &Path, dice: &mut Dice) -> u64 {
        let status = fs::metadata(path).unwrap();
        if status.is_dir() {
            let entries = fs::read_dir(path).unwrap();
            return entries.map(|entry| self.lose_under(&entry.unwrap().path(), dice)).sum();
        }
        let Ok(journal) = fs::read(self.0.join(journal::name(&status))) else { return 0 };
        undo(&File::options().write(true).open(path).unwrap(), &journal, dice)
    }
}

/// Each sector ends as one of its versions since the last sync, and so does the file's length.
fn undo(file: &File, mut journal: &[u8], dice: &mut Dice) -> u64 {
    let entries = Vec::from_iter(std::iter::from_fn(|| Entry::decode(&mut journal)));
    let (lost_of_8, unit) = (dice.pick(&[0, 1, 4, 8, 8]), dice.pick(&[1, 8, 16]) * SECTOR);
    let now = file.metadata().unwrap().len();
    let length = match entries.first() {
        Some(oldest) if lost_of_8 == 8 => oldest.length,
        _ => now,
    };
    let mut lost = 0;
    for entry in entries.iter().rev() {
        for (number, bytes) in entry.bytes.chunks(unit).enumerate() {
            if dice.below(8) < lost_of_8 {
                file.write_all_at(bytes, entry.offset + (number * unit) as u64).unwrap();
                lost += bytes.len().div_ceil(SECTOR) as u64;
            }
        }
    }
    file.set_len(length).unwrap();
    lost
}
