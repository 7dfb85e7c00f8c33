//! A folder of plain files, with the operations that a server uses on a database's.

use crate::latency::Disk;
use fuser::consts::{FOPEN_KEEP_CACHE, FUSE_WRITEBACK_CACHE};
use fuser::*;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString, c_int};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, fchown};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

/// Nothing changes beneath the mount.
const FOR_EVER: Duration = Duration::from_secs(86_400);
const MOST_WAITING: u16 = 128;

pub struct Folder {
    path: PathBuf,
    disk: Disk,
    /// By inode number, less one. The first is the folder itself.
    files: Vec<Arc<File>>,
    names: HashMap<OsString, u64>,
}

fn code(error: io::Error) -> c_int {
    error.raw_os_error().expect("a system call has failed")
}

impl Folder {
    pub fn new(path: PathBuf, disk: Disk) -> io::Result<Self> {
        Ok(Self { files: vec![File::open(&path)?.into()], names: HashMap::new(), path, disk })
    }

    fn file(&self, inode: u64) -> &Arc<File> {
        &self.files[inode as usize - 1]
    }

    fn find(&mut self, name: &OsStr, creates: bool) -> io::Result<FileAttr> {
        if !self.names.contains_key(name) {
            let file = File::options()
                .read(true)
                .write(true)
                .create(creates)
                .open(self.path.join(name))?;
            let folder = self.file(FUSE_ROOT_ID).metadata()?;
            fchown(&file, Some(folder.uid()), Some(folder.gid()))?;
            self.files.push(file.into());
            self.names.insert(name.into(), self.files.len() as u64);
        }
        self.attributes(self.names[name])
    }

    fn attributes(&self, ino: u64) -> io::Result<FileAttr> {
        let it = self.file(ino).metadata()?;
        let time = it.modified()?;
        Ok(FileAttr {
            ino,
            size: it.len(),
            blocks: it.blocks(),
            atime: time,
            mtime: time,
            ctime: time,
            crtime: time,
            kind: if it.is_dir() { FileType::Directory } else { FileType::RegularFile },
            perm: it.mode() as u16 & 0o777,
            nlink: 1,
            uid: it.uid(),
            gid: it.gid(),
            rdev: 0,
            blksize: 4096,
            flags: 0,
        })
    }
}

/// Answers with `$ok` if `$result` is, and with its error otherwise.
macro_rules! answer {
    ($reply:ident, $result:expr, $value:pat => $ok:expr) => {
        match $result {
            Ok($value) => $ok,
            Err(error) => $reply.error(code(error)),
        }
    };
}

impl Filesystem for Folder {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> Result<(), c_int> {
        config.add_capabilities(FUSE_WRITEBACK_CACHE).expect("the kernel caches writes");
        config.set_max_background(MOST_WAITING).expect("it is above zero");
        config.set_congestion_threshold(MOST_WAITING).expect("it is above zero");
        Ok(())
    }

    fn lookup(&mut self, _: &Request, _: u64, name: &OsStr, reply: ReplyEntry) {
        answer!(reply, self.find(name, false), it => reply.entry(&FOR_EVER, &it, 0));
    }

    fn create(
        &mut self,
        _: &Request,
        _: u64,
        name: &OsStr,
        _: u32,
        _: u32,
        _: i32,
        reply: ReplyCreate,
    ) {
        answer!(reply, self.find(name, true), it => reply.created(&FOR_EVER, &it, 0, 0, FOPEN_KEEP_CACHE));
    }

    fn getattr(&mut self, _: &Request, inode: u64, _: Option<u64>, reply: ReplyAttr) {
        answer!(reply, self.attributes(inode), it => reply.attr(&FOR_EVER, &it));
    }

    fn setattr(
        &mut self,
        _: &Request,
        inode: u64,
        _: Option<u32>,
        _: Option<u32>,
        _: Option<u32>,
        size: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<u64>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<u32>,
        reply: ReplyAttr,
    ) {
        let resized = size.map_or(Ok(()), |size| self.file(inode).set_len(size));
        answer!(reply, resized.and_then(|()| self.attributes(inode)), it => reply.attr(&FOR_EVER, &it));
    }

    fn unlink(&mut self, _: &Request, _: u64, name: &OsStr, reply: ReplyEmpty) {
        self.names.remove(name);
        answer!(reply, fs::remove_file(self.path.join(name)), () => reply.ok());
    }

    fn rename(
        &mut self,
        _: &Request,
        _: u64,
        old: &OsStr,
        _: u64,
        new: &OsStr,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let inode = self.names.remove(old);
        self.names.extend(inode.map(|inode| (new.into(), inode)));
        answer!(reply, fs::rename(self.path.join(old), self.path.join(new)), () => reply.ok());
    }

    fn open(&mut self, _: &Request, _: u64, _: i32, reply: ReplyOpen) {
        reply.opened(0, FOPEN_KEEP_CACHE);
    }

    fn read(
        &mut self,
        _: &Request,
        inode: u64,
        _: u64,
        offset: i64,
        size: u32,
        _: i32,
        _: Option<u64>,
        reply: ReplyData,
    ) {
        let file = self.file(inode).clone();
        self.disk.request(size, move || {
            let mut bytes = vec![0; size as usize];
            answer!(reply, file.read_at(&mut bytes, offset as u64), length => reply.data(&bytes[..length]));
        });
    }

    fn write(
        &mut self,
        _: &Request,
        inode: u64,
        _: u64,
        offset: i64,
        bytes: &[u8],
        _: u32,
        _: i32,
        _: Option<u64>,
        reply: ReplyWrite,
    ) {
        answer!(reply, self.file(inode).write_all_at(bytes, offset as u64), () => reply.written(bytes.len() as u32));
    }

    fn fsync(&mut self, _: &Request, _: u64, _: u64, _: bool, reply: ReplyEmpty) {
        self.disk.request(0, || reply.ok());
    }
}
