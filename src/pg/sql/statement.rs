//! A `VACUUM` statement's tree: its options, and the relations that it stands for.
//!
//! The warnings about locks and privileges are the server's own, so that scripts see no change.

use crate::pg::catalog::Class;
use crate::pg::process::lock::Lock;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::text;
use crate::pg::{Oid, compat};
use pgrx::PgList;
use pgrx::pg_sys::{self, List, NodeTag, PlannedStmt, RangeVar, VacuumRelation, VacuumStmt};
use std::ptr::null_mut;

/// The options of `VACUUM` that `ANALYZE` has too.
const ANALYZE_OPTIONS: [&str; 3] = ["verbose", "skip_locked", "buffer_usage_limit"];

/// Valid until the statement ends.
#[derive(Clone, Copy)]
pub struct Statement(*mut VacuumStmt);

/// What follows an option's name.
pub enum Value {
    Absent,
    Integer(i32),
    Word(String),
    Other,
}

/// One relation to vacuum.
#[derive(Clone, Copy)]
pub struct Item {
    oid: Oid,
    /// Null unless the statement names it. The server warns only about those that it names.
    name: *mut RangeVar,
    columns: *mut List,
}

// SAFETY: it points only into the statement's tree, which no scratch memory holds. A backend has
// no other thread.
unsafe impl Send for Item {}

/// Work on one relation that is left to the server.
pub enum Part {
    /// The whole statement, with all its options.
    Vacuum(Item),
    Analyze(Item),
}

/// # Safety
/// `list` is null or a list of pointers to `T`.
unsafe fn pointers<T>(list: *mut List) -> impl Iterator<Item = *mut T> {
    // SAFETY: the caller's promise.
    Vec::from_iter(unsafe { PgList::from_pg(list) }.iter_ptr()).into_iter()
}

impl Statement {
    /// `None` for any other command, `ANALYZE` included.
    ///
    /// # Safety
    /// `plan` is the utility statement that is being executed.
    pub(in crate::pg) unsafe fn of(plan: *mut PlannedStmt) -> Option<Self> {
        // SAFETY: the tag is checked before the cast is used.
        unsafe {
            let tree = (*plan).utilityStmt.cast::<VacuumStmt>();
            ((*tree).type_ == NodeTag::T_VacuumStmt && (*tree).is_vacuumcmd).then_some(Self(tree))
        }
    }

    /// `None` for the name of an option that this server does not have yet.
    pub fn options(self) -> Vec<(Option<String>, Value)> {
        // SAFETY: the grammar gives a list of definitions, each with a value node or none.
        unsafe {
            let read = |option: *mut pg_sys::DefElem| {
                let node = (*option).arg;
                let value = match node.as_ref().map(|node| node.type_) {
                    None => Value::Absent,
                    Some(NodeTag::T_Integer) => Value::Integer(pg_sys::defGetInt32(option)),
                    Some(NodeTag::T_String) => {
                        Value::Word(text::from_server(pg_sys::defGetString(option)))
                    }
                    Some(_) => Value::Other,
                };
                let name = text::from_server((*option).defname);
                (Some(name).filter(|name| !compat::LATER_OPTIONS.contains(&name.as_str())), value)
            };
            pointers((*self.0).options).map(read).collect()
        }
    }

    fn named(self) -> impl Iterator<Item = VacuumRelation> {
        // SAFETY: the grammar gives a list of these.
        unsafe { pointers::<VacuumRelation>((*self.0).rels).map(|named| *named) }
    }

    pub fn is_for_database(self) -> bool {
        self.named().next().is_none()
    }

    pub fn has_columns(self) -> bool {
        self.named().any(|named| !named.va_cols.is_null())
    }

    /// The grammar leaves the OIDs out. A hook before ours may have put them in.
    pub fn is_rewritten(self) -> bool {
        self.named().any(|named| named.oid != pg_sys::InvalidOid)
    }

    /// What the names mean now, without a lock.
    pub fn peek(self) -> impl Iterator<Item = Oid> {
        let missing_ok = pg_sys::RVROption::RVR_MISSING_OK;
        self.named().filter_map(move |named| look_up(named.relation, pg_sys::NoLock, missing_ok))
    }

    /// Every relation to vacuum, in the server's order. A name that means nothing is an error.
    pub fn items(self, skip_locked: bool) -> Vec<Item> {
        if self.is_for_database() {
            return whole_database();
        }
        self.named().flat_map(|named| expand(named, skip_locked)).collect()
    }
}

fn look_up(name: *mut RangeVar, lock: u32, flags: u32) -> Option<Oid> {
    // SAFETY: the name is the statement's.
    let oid = unsafe { pg_sys::RangeVarGetRelidExtended(name, lock as _, flags, None, null_mut()) };
    Some(oid).filter(|&oid| oid != pg_sys::InvalidOid)
}

#[track_caller]
fn warn(code: Code, message: String) {
    Error::without_hint(code, message).warn();
}

/// The named relation and its descendants. Their privileges are checked when their turn comes.
fn expand(named: VacuumRelation, skip_locked: bool) -> Vec<Item> {
    let (name, columns) = (named.relation, named.va_cols);
    // SAFETY: the name is the statement's.
    let (spelling, is_only) = unsafe { (text::from_server((*name).relname), !(*name).inh) };
    let flags = if skip_locked { pg_sys::RVROption::RVR_SKIP_LOCKED } else { 0 };
    let Some(oid) = look_up(name, pg_sys::AccessShareLock, flags) else {
        let message = format!("skipping vacuum of \"{spelling}\" --- lock not available");
        warn(Code::ERRCODE_LOCK_NOT_AVAILABLE, message);
        return Vec::new();
    };
    let class = Class::require(oid);
    // SAFETY: the relation is open under the lock that the look-up took.
    let is_permitted = unsafe {
        let relation = pg_sys::relation_open(oid, pg_sys::NoLock as _);
        let is_permitted = compat::may_vacuum_or_warn(oid, (*relation).rd_rel);
        pg_sys::relation_close(relation, pg_sys::NoLock as _);
        is_permitted
    };
    let is_partitioned = class.kind == crate::pg::catalog::Kind::Partitioned;
    if is_partitioned && is_only {
        let message = format!("VACUUM ONLY of partitioned table \"{spelling}\" has no effect");
        warn(Code::ERRCODE_WARNING, message);
    }
    let descends = !is_only && (is_partitioned || compat::VACUUMS_CHILDREN);
    let family = if descends { class.family() } else { Vec::new() };
    // SAFETY: taken above. To keep it while we wait for the next name would invite a deadlock.
    unsafe { pg_sys::UnlockRelationOid(oid, pg_sys::AccessShareLock as _) };
    let descendants = family.into_iter().skip(1).map(|oid| Item { oid, name: null_mut(), columns });
    is_permitted.then_some(Item { oid, name, columns }).into_iter().chain(descendants).collect()
}

fn whole_database() -> Vec<Item> {
    use pg_sys::{RELKIND_MATVIEW, RELKIND_PARTITIONED_TABLE, RELKIND_RELATION};
    let mut items = Vec::new();
    crate::pg::catalog::each_relation(|form| {
        let (oid, kind) = (form.oid, form.relkind as u8);
        let is_table =
            matches!(kind, RELKIND_RELATION | RELKIND_MATVIEW | RELKIND_PARTITIONED_TABLE);
        let is_asked = is_table || compat::WARNS_OF_EVERY_RELATION;
        let form = std::ptr::from_ref(form).cast_mut();
        // SAFETY: it is the relation's row, which is only read.
        if is_asked && unsafe { compat::may_vacuum_or_warn(oid, form) } && is_table {
            items.push(Item { oid, name: null_mut(), columns: null_mut() });
        }
    });
    items
}

/// A relation under the vacuum's lock, which outlasts commits. An error releases it.
pub struct Claim {
    pub class: Class,
    pub is_temp: bool,
    id: pg_sys::LockRelId,
}

impl Item {
    /// `None` if it is gone, busy or not the caller's. The server has then said what it says.
    pub fn claim(self, skip_locked: bool) -> Option<Claim> {
        let options =
            pg_sys::VACOPT_VACUUM | if skip_locked { pg_sys::VACOPT_SKIP_LOCKED } else { 0 };
        let lock = Lock::Vacuum as pg_sys::LOCKMODE;
        // SAFETY: the relation is open until the end, under the lock that opening took.
        unsafe {
            let open = pg_sys::vacuum_open_relation(self.oid, self.name, options, false, lock);
            let (mut id, form) = open.as_ref().map(|r| (r.rd_lockInfo.lockRelId, r.rd_rel))?;
            let claim = compat::may_vacuum_or_warn(self.oid, form).then(|| {
                pg_sys::LockRelationIdForSession(&mut id, lock);
                let is_temp = (*form).relpersistence as u8 == pg_sys::RELPERSISTENCE_TEMP;
                Claim { class: Class::require(self.oid), is_temp, id }
            });
            pg_sys::relation_close(open, lock);
            claim
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: taken by `claim`.
            unsafe { pg_sys::UnlockRelationIdForSession(&mut self.id, Lock::Vacuum as _) }
        }
    }
}

impl Part {
    /// A statement for this part alone, in the current memory context.
    ///
    /// # Safety
    /// `whole` is the `VACUUM` that the part came from.
    pub(in crate::pg) unsafe fn plan(self, whole: *mut PlannedStmt) -> *mut PlannedStmt {
        let (Part::Vacuum(item) | Part::Analyze(item)) = self;
        // SAFETY: only the copy is changed. What it shares with the original is only read.
        unsafe {
            let (plan, original) = (duplicate(whole), (*whole).utilityStmt.cast::<VacuumStmt>());
            let tree = duplicate(original);
            let relation = pg_sys::makeVacuumRelation(item.name, item.oid, item.columns);
            (*tree).rels = pg_sys::lappend(null_mut(), relation.cast());
            if matches!(self, Part::Analyze(_)) {
                (*tree).is_vacuumcmd = false;
                (*tree).options = pointers::<pg_sys::DefElem>((*original).options)
                    .filter(|&o| ANALYZE_OPTIONS.contains(&&*text::from_server((*o).defname)))
                    .fold(null_mut(), |list, option| pg_sys::lappend(list, option.cast()));
            }
            (*plan).utilityStmt = tree.cast();
            plan
        }
    }
}

/// A shallow copy: a deep one of a statement that names n tables, for each, would be quadratic.
unsafe fn duplicate<T: Copy>(node: *mut T) -> *mut T {
    // SAFETY: the caller's node is valid, and the server's memory is aligned for any node.
    unsafe {
        let copy = pg_sys::palloc(size_of::<T>()).cast::<T>();
        copy.write(*node);
        copy
    }
}
