//! Where the users' functions that an index calls during a vacuum may run.

use super::Index;
use crate::pg::runtime::ffi;
use crate::pg::{Oid, catalog};
use pgrx::pg_sys::{self, Datum, SysCacheIdentifier};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Safety {
    Anywhere,
    InLeader,
    /// They can fail in parallel mode, even in the leader.
    WithoutWorkers,
}

/// A bulk delete calls support functions: a B-tree compares keys to delete a page, and GIN to
/// empty its pending list.
pub fn of_support_functions(index: &Index) -> Safety {
    // SAFETY: an open index has a support function, or none, for each of its method's numbers
    // and each key column, and an operator family for each key column.
    let (mut functions, families) = unsafe {
        let keys = (*index.read(|entry| entry.rd_index)).indnkeyatts as usize;
        let count = keys * usize::from(index.method().amsupport);
        let copy = |oids: *mut Oid, count| Vec::from_iter((0..count).map(|at| *oids.add(at)));
        (
            copy(index.read(|entry| entry.rd_support), count),
            copy(index.read(|e| e.rd_opfamily), keys),
        )
    };
    let is_users = |oid: &Oid| !catalog::is_built_in(*oid);
    if index.is_brin() {
        functions.extend(families.into_iter().filter(is_users).flat_map(operator_functions));
    }
    functions.into_iter().filter(is_users).map(of_function).max().unwrap_or(Safety::Anywhere)
}

/// A cleanup may evaluate the index's expressions too, as BRIN's does.
pub fn has_safe_expressions(index: &Index) -> bool {
    let columns = [pg_sys::Anum_pg_index_indexprs, pg_sys::Anum_pg_index_indpred];
    // SAFETY: both columns hold a tree as text.
    columns.into_iter().filter_map(|column| index.stored_tree(column)).all(|text| unsafe {
        let tree = pg_sys::stringToNode(pg_sys::text_to_cstring(text.cast_mut_ptr()));
        pg_sys::max_parallel_hazard(tree.cast()) as u8 == pg_sys::PROPARALLEL_SAFE
    })
}

fn of_function(function: Oid) -> Safety {
    // SAFETY: the function's row is pinned while it is read.
    let (label, language) = unsafe {
        let row = pg_sys::SearchSysCache1(SysCacheIdentifier::PROCOID as i32, function.into());
        // An optional support function can be dropped while the server's cache still lists it.
        if row.is_null() {
            return Safety::InLeader;
        }
        let form: &pg_sys::FormData_pg_proc = &*pg_sys::heap_tuple_get_struct(row);
        let facts = (form.proparallel as u8, form.prolang.to_u32());
        pg_sys::ReleaseSysCache(row);
        facts
    };
    // Many extensions leave their C functions unlabelled, and the server's own parallel vacuum
    // runs those. One in SQL or a procedural language may well begin a subtransaction or write.
    let is_compiled = [ffi::ClanguageId, ffi::INTERNALlanguageId].contains(&language);
    match label {
        pg_sys::PROPARALLEL_SAFE => Safety::Anywhere,
        pg_sys::PROPARALLEL_UNSAFE if !is_compiled => Safety::WithoutWorkers,
        _ => Safety::InLeader,
    }
}

/// BRIN's own support functions compare values with these.
fn operator_functions(family: Oid) -> Vec<Oid> {
    let (cache, none) = (SysCacheIdentifier::AMOPSTRATEGY as i32, Datum::from(0));
    // SAFETY: the list is pinned while its members, which are rows of `pg_amop`, are read.
    unsafe {
        let list = pg_sys::SearchSysCacheList(cache, 1, family.into(), none, none);
        let function = |&member: &*mut pg_sys::CatCTup| {
            let form =
                pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_amop>(&raw mut (*member).tuple);
            pg_sys::get_opcode((*form).amopopr)
        };
        let members = (*list).members.as_slice((*list).n_members as usize);
        let functions = members.iter().map(function).collect();
        pg_sys::ReleaseCatCacheList(list);
        functions
    }
}
