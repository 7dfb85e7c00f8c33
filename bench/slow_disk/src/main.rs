//! Mounts a database's folder over itself, and answers each read and sync a millisecond late. The
//! kernel's page cache, read-ahead and advice work above it as on a real disk.
//!
//! For each line on its input it prints the megabytes read since the last, and the mean number of
//! reads that each found under way, itself included. It ends when the folder is unmounted.

mod folder;
mod latency;

use fuser::{MountOption, Session};
use std::io::{self, Error};
use std::os::fd::AsRawFd;

fn main() -> io::Result<()> {
    let path = std::env::args().nth(1).ok_or(Error::other("give the folder to mount"))?;
    // The mount hides the folder from every path but this one.
    let beneath = std::fs::File::open(&path)?;
    let (disk, counts) = latency::Disk::start();
    let folder =
        folder::Folder::new(format!("/proc/self/fd/{}", beneath.as_raw_fd()).into(), disk)?;
    let mut session = Session::new(folder, path, &[MountOption::AllowOther])?;
    std::thread::spawn(move || io::stdin().lines().for_each(|_| println!("{}", counts.take())));
    match session.run() {
        // An unmount can come while a request is being read.
        Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => Ok(()),
        ended => ended,
    }
}
