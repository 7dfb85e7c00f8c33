//! Privileges, and the fields of an open relation.

use crate::pg::runtime::ffi;
use pgrx::pg_sys::{self, Oid, RelationData};

/// Whether the current role may `VACUUM` the relation.
pub fn may_vacuum(oid: Oid, is_shared: bool) -> bool {
    // SAFETY: catalog lookups by value.
    unsafe {
        let (role, database) = (pg_sys::GetUserId(), pg_sys::MyDatabaseId);
        #[cfg(feature = "pg15")]
        let owns_database = pg_sys::pg_database_ownercheck(database, role);
        #[cfg(not(feature = "pg15"))]
        let owns_database = pg_sys::object_ownercheck(pg_sys::DatabaseRelationId, database, role);
        if owns_database && !is_shared {
            return true;
        }
        #[cfg(feature = "pg15")]
        return pg_sys::pg_class_ownercheck(oid, role);
        #[cfg(feature = "pg16")]
        return pg_sys::object_ownercheck(pg_sys::RelationRelationId, oid, role);
        #[cfg(any(feature = "pg17", feature = "pg18"))]
        return pg_sys::pg_class_aclcheck(oid, role, pg_sys::ACL_MAINTAIN.into())
            == pg_sys::AclResult::ACLCHECK_OK;
    }
}

pub const HOW_TO_GET_THE_RIGHT: &str = if cfg!(any(feature = "pg15", feature = "pg16")) {
    "Run it as the owner of the table or of the database."
} else {
    "Run it as the owner of the table or of the database, or GRANT MAINTAIN on the table."
};

pub fn filenode(relation: &RelationData) -> Oid {
    #[cfg(feature = "pg15")]
    return relation.rd_node.relNode;
    #[cfg(not(feature = "pg15"))]
    return relation.rd_locator.relNumber;
}

/// The tablespace, database and number of the relation's file.
pub fn file_of(relation: &RelationData) -> [Oid; 3] {
    #[cfg(feature = "pg15")]
    return [relation.rd_node.spcNode, relation.rd_node.dbNode, filenode(relation)];
    #[cfg(not(feature = "pg15"))]
    return [relation.rd_locator.spcOid, relation.rd_locator.dbOid, filenode(relation)];
}

/// As `file_of`.
pub fn file_in(tag: &pg_sys::BufferTag) -> [Oid; 3] {
    #[cfg(feature = "pg15")]
    return [tag.rnode.spcNode, tag.rnode.dbNode, tag.rnode.relNode];
    #[cfg(not(feature = "pg15"))]
    return [tag.spcOid, tag.dbOid, tag.relNumber];
}

/// Pins a block of a file as `file_of` gives it.
///
/// # Safety
/// Its relation and its database are locked.
pub unsafe fn read_in_file(
    [tablespace, database, number]: [Oid; 3],
    (block, is_logged): (u32, bool),
    ring: pg_sys::BufferAccessStrategy,
) -> pg_sys::Buffer {
    #[cfg(feature = "pg15")]
    let file = pg_sys::RelFileNode { spcNode: tablespace, dbNode: database, relNode: number };
    #[cfg(not(feature = "pg15"))]
    let file = pg_sys::RelFileLocator { spcOid: tablespace, dbOid: database, relNumber: number };
    let (fork, mode) = (pg_sys::ForkNumber::MAIN_FORKNUM, pg_sys::ReadBufferMode::RBM_NORMAL);
    // SAFETY: the caller's promise.
    unsafe { pg_sys::ReadBufferWithoutRelcache(file, fork, block, mode, ring, is_logged) }
}

/// The file of a catalog whose `relfilenode` is 0, in the database with this folder.
pub fn mapped_file(folder: &std::ffi::CStr, catalog: Oid) -> Oid {
    use crate::pg::runtime::ffi;
    #[cfg(feature = "pg15")]
    use ffi::RelationMapOidToFilenodeForDatabase as look_up;
    #[cfg(not(feature = "pg15"))]
    use ffi::RelationMapOidToFilenumberForDatabase as look_up;
    // SAFETY: it only reads the C string, and takes the lock for the map itself.
    unsafe { ffi::guarded(|| look_up(folder.as_ptr().cast_mut(), catalog)) }
}

/// Whether `old_snapshot_threshold` is on. Its error is detected on the pages themselves.
pub fn snapshots_can_expire() -> bool {
    #[cfg(any(feature = "pg15", feature = "pg16"))]
    // SAFETY: reads a setting.
    return unsafe { pg_sys::old_snapshot_threshold } >= 0;
    #[cfg(any(feature = "pg17", feature = "pg18"))]
    return false;
}

/// The timers that end a statement with an error.
pub const TIMEOUTS: &[ffi::TimeoutId::Type] = &[
    ffi::TimeoutId::STATEMENT_TIMEOUT,
    #[cfg(any(feature = "pg17", feature = "pg18"))]
    ffi::TimeoutId::TRANSACTION_TIMEOUT,
];

/// The failure rate for eager freezing that the table sets, and the server's. Both came with 18.
#[cfg_attr(not(feature = "pg18"), expect(unused_variables))]
pub fn eager_failure_rates(options: Option<pg_sys::StdRdOptions>) -> (Option<f64>, f64) {
    #[cfg(not(feature = "pg18"))]
    return (None, 0.03);
    #[cfg(feature = "pg18")]
    return (
        options.map(|set| set.vacuum_max_eager_freeze_failure_rate).filter(|&rate| rate >= 0.0),
        // SAFETY: reads a setting.
        unsafe { pg_sys::vacuum_max_eager_freeze_failure_rate },
    );
}

pub fn has_new_storage(relation: &RelationData) -> bool {
    #[cfg(feature = "pg15")]
    return relation.rd_firstRelfilenodeSubid != 0;
    #[cfg(not(feature = "pg15"))]
    return relation.rd_firstRelfilelocatorSubid != 0;
}

pub fn may_truncate(asked: Option<bool>, options: Option<pg_sys::StdRdOptions>) -> bool {
    if snapshots_can_expire() {
        return false;
    }
    #[cfg(not(feature = "pg18"))]
    let default = true;
    #[cfg(feature = "pg18")]
    // SAFETY: reads a setting.
    let (default, options) =
        (unsafe { pg_sys::vacuum_truncate }, options.filter(|set| set.vacuum_truncate_set));
    asked.or(options.map(|options| options.vacuum_truncate)).unwrap_or(default)
}

/// The heap whose horizon decides when a deleted index page can be reused. 15 uses the cluster's.
pub fn horizon_of_index(heap: pg_sys::Relation) -> pg_sys::Relation {
    if cfg!(feature = "pg15") { std::ptr::null_mut() } else { heap }
}

#[cfg_attr(feature = "pg15", expect(unused_variables))]
pub fn index_vacuum_info(heap: pg_sys::Relation, rows: f64) -> pg_sys::IndexVacuumInfo {
    pg_sys::IndexVacuumInfo {
        #[cfg(not(feature = "pg15"))]
        heaprel: heap,
        estimated_count: true,
        num_heap_tuples: rows,
        message_level: pg_sys::DEBUG2 as i32,
        ..Default::default()
    }
}
