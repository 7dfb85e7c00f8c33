//! The tables of any database, read through shared buffers with no connection to it, as `CREATE
//! DATABASE` reads its template. Nothing here waits for a lock.

use crate::pg::process::lock::{Lock, Wait};
use crate::pg::process::lock_tag;
use crate::pg::runtime::text;
use crate::pg::storage::buffer::{Pinned, Ring};
use crate::pg::storage::relation::Relation;
use crate::pg::{Oid, check_for_interrupts, compat};
use model::Block;
use model::layout::page::{ItemState, PAGE_SIZE, Page};
use pgrx::pg_sys::{self, FormData_pg_class, LOCKTAG, NameData};
use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::ops::RangeBounds;

const RING_KB: u32 = 256;
const MODE: pg_sys::LOCKMODE = pg_sys::AccessShareLock as _;

struct Held(LOCKTAG);

impl Held {
    fn take(tag: LOCKTAG) -> Option<Self> {
        // SAFETY: takes a value, and does not wait.
        let result = unsafe { pg_sys::LockAcquire(&tag, MODE, false, true) };
        (result != pg_sys::LockAcquireResult::LOCKACQUIRE_NOT_AVAIL).then(|| Self(tag))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: ours.
            unsafe { pg_sys::LockRelease(&self.0, MODE, false) };
        }
    }
}

/// Its lock keeps it from being dropped or moved.
pub struct Database {
    oid: Oid,
    tablespace: Oid,
    has_our_encoding: bool,
    ring: Ring,
    _lock: Held,
}

/// A row of its `pg_class`.
pub struct Table {
    pub oid: Oid,
    /// Qualified and quoted.
    pub name: String,
    pub schema: Oid,
    pub toast: Oid,
    pub is_temp_table: bool,
    pub frozen_xid: u32,
    /// Of its row.
    block: Block,
    pub(in crate::pg) form: FormData_pg_class,
    pub(in crate::pg) options: Option<pg_sys::StdRdOptions>,
}

impl Database {
    /// `None` if it has gone, or is going.
    pub fn open(oid: Oid) -> Option<Self> {
        let lock = Held::take(lock_tag::database(oid))?;
        // SAFETY: the cache row is pinned while its fixed part is read.
        let (form, encoding) = unsafe {
            pg_sys::AcceptInvalidationMessages();
            let row =
                pg_sys::SearchSysCache1(pg_sys::SysCacheIdentifier::DATABASEOID as _, oid.into());
            let form =
                *pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_database>(row.as_mut()?);
            pg_sys::ReleaseSysCache(row);
            (form, pg_sys::GetDatabaseEncoding())
        };
        let (tablespace, has_our_encoding) = (form.dattablespace, form.encoding == encoding);
        // This limit marks a drop that was interrupted.
        let ring = (form.datconnlimit != -2).then(|| Ring::new(RING_KB))?;
        Some(Self { oid, tablespace, has_our_encoding, ring, _lock: lock })
    }

    /// `None` if a catalog is locked.
    pub fn tables(&self, is_wanted: impl Fn(&Table) -> bool) -> Option<Vec<Table>> {
        let (classes, schemas) = (pg_sys::RelationRelationId, pg_sys::NamespaceRelationId);
        let _locks = [self.lock(classes)?, self.lock(schemas)?];
        let ours = Relation::open(classes, Lock::Inspect, Wait::No).ok()?;
        let (mut tables, mut schemas_file) = (Vec::new(), None);
        // SAFETY: every database's `pg_class` has the shape of ours, and a heap's options are that struct.
        self.each_row(self.mapped(classes), .., |row| unsafe {
            let form = *pg_sys::heap_tuple_get_struct::<FormData_pg_class>(row);
            schemas_file = schemas_file.or((form.oid == schemas).then(|| self.file(&form)));
            let mut table =
                Table::new(form, pgrx::itemptr::item_pointer_get_block_number(&(*row).t_self));
            if is_wanted(&table) {
                let is_heap = b"rmt".contains(&(form.relkind as u8));
                let options =
                    is_heap.then(|| pg_sys::extractRelOptions(row, (*ours.raw()).rd_att, None));
                table.options =
                    options.and_then(|it| it.cast::<pg_sys::StdRdOptions>().as_ref().copied());
                tables.push(table);
            }
        });
        let mut names = HashMap::new();
        // SAFETY: that is the catalog's row.
        self.each_row(schemas_file?, .., |row| unsafe {
            let form = &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_namespace>(row);
            names.insert(form.oid, form.nspname);
        });
        for table in &mut tables {
            let [schema, name] =
                [names.get(&table.schema)?, &table.form.relname].map(|it| self.spell(it));
            // SAFETY: takes two C strings, and returns one.
            table.name = unsafe {
                text::from_server(pg_sys::quote_qualified_identifier(
                    schema.as_ptr(),
                    name.as_ptr(),
                ))
            };
        }
        Some(tables)
    }

    /// By its files, so it needs no lock.
    pub fn pages(&self, table: &Table) -> Block {
        self.length(self.file(&table.form))
    }

    /// Visits up to so many pages from all over a heap, and none if it is locked.
    pub fn sample(&self, table: &Table, most: Block, mut visit: impl FnMut(Page)) {
        let Some(_lock) = self.lock(table.oid) else { return };
        let (file, is_logged) = (
            self.file(&table.form),
            table.form.relpersistence as u8 == pg_sys::RELPERSISTENCE_PERMANENT,
        );
        let pages = if table.form.relam == pg_sys::HEAP_TABLE_AM_OID && self.still_has(table) {
            self.length(file)
        } else {
            0
        };
        let step = pages.div_ceil(most).max(1);
        for block in (step / 2..pages).step_by(step as usize) {
            visit(self.read(file, block, is_logged).share().page());
        }
    }

    /// It may have been rewritten or dropped before we had its lock.
    fn still_has(&self, table: &Table) -> bool {
        let (classes, mut is_there) = (pg_sys::RelationRelationId, false);
        let Some(_lock) = self.lock(classes) else { return false };
        self.each_row(self.mapped(classes), table.block..=table.block, |row| {
            // SAFETY: that is the catalog's row.
            let now = unsafe { &*pg_sys::heap_tuple_get_struct::<FormData_pg_class>(row) };
            is_there |= now.oid == table.oid && self.file(now) == self.file(&table.form);
        });
        is_there
    }

    fn lock(&self, relation: Oid) -> Option<Held> {
        Held::take(lock_tag::relation_in(self.oid, relation))
    }

    fn spell(&self, name: &NameData) -> CString {
        // SAFETY: a name is a C string.
        let bytes = unsafe { CStr::from_ptr(name.data.as_ptr()) }.to_bytes().iter();
        let spelt =
            bytes.map(|&byte| if self.has_our_encoding || byte.is_ascii() { byte } else { b'?' });
        CString::new(Vec::from_iter(spelt)).expect("it was a C string")
    }

    fn folder(&self, tablespace: Oid) -> CString {
        // SAFETY: takes values, and returns a C string.
        unsafe { CStr::from_ptr(pg_sys::GetDatabasePath(self.oid, tablespace)) }.into()
    }

    fn mapped(&self, catalog: Oid) -> [Oid; 3] {
        [self.tablespace, self.oid, compat::mapped_file(&self.folder(self.tablespace), catalog)]
    }

    fn file(&self, form: &FormData_pg_class) -> [Oid; 3] {
        match (form.reltablespace, form.relfilenode) {
            (_, Oid::INVALID) => self.mapped(form.oid),
            (Oid::INVALID, number) => [self.tablespace, self.oid, number],
            (tablespace, number) => [tablespace, self.oid, number],
        }
    }

    fn length(&self, [tablespace, _, number]: [Oid; 3]) -> Block {
        let first = format!("{}/{}", self.folder(tablespace).to_string_lossy(), number.to_u32());
        let paths = std::iter::once(first.clone()).chain((1..).map(|at| format!("{first}.{at}")));
        let bytes: u64 =
            paths.map_while(|path| std::fs::metadata(path).ok()).map(|it| it.len()).sum();
        (bytes / PAGE_SIZE as u64) as Block
    }

    fn read(&self, file: [Oid; 3], block: Block, is_logged: bool) -> Pinned {
        check_for_interrupts();
        // SAFETY: each caller has the relation's lock, and the pin is handed over.
        unsafe {
            Pinned::from_raw(compat::read_in_file(file, (block, is_logged), self.ring.raw()), block)
        }
    }

    /// The committed rows of a locked catalog. No snapshot of ours protects another database's.
    fn each_row(
        &self,
        file: [Oid; 3],
        blocks: impl RangeBounds<Block>,
        mut visit: impl FnMut(pg_sys::HeapTuple),
    ) {
        for block in (0..self.length(file)).filter(|block| blocks.contains(block)) {
            let mut pin = self.read(file, block, true);
            let page = pin.share();
            for (offset, item) in page.page().items().filter(|it| it.1.state() == ItemState::Normal)
            {
                let mut row = pg_sys::HeapTupleData {
                    t_len: item.length() as u32,
                    t_tableOid: pg_sys::RelationRelationId,
                    ..Default::default()
                };
                pgrx::itemptr::item_pointer_set_all(&mut row.t_self, block, offset);
                // SAFETY: the tuple is on a page that is locked.
                let is_visible = unsafe {
                    row.t_data = page.raw_page().add(item.position()).cast();
                    pg_sys::HeapTupleSatisfiesVisibility(
                        &mut row,
                        &raw mut pg_sys::SnapshotSelfData,
                        page.buffer(),
                    )
                };
                if is_visible {
                    visit(&mut row);
                }
            }
        }
    }
}

impl Table {
    fn new(form: FormData_pg_class, block: Block) -> Self {
        Self {
            block,
            oid: form.oid,
            name: String::new(),
            schema: form.relnamespace,
            toast: form.reltoastrelid,
            is_temp_table: form.relpersistence as u8 == pg_sys::RELPERSISTENCE_TEMP
                && form.relkind as u8 == pg_sys::RELKIND_RELATION,
            frozen_xid: form.relfrozenxid.into(),
            form,
            options: None,
        }
    }

    /// Its pages are in the buffers of its own connection.
    pub fn is_temp(&self) -> bool {
        self.form.relpersistence as u8 == pg_sys::RELPERSISTENCE_TEMP
    }
}
