//! Moves a row by an ordinary update that changes no value and fires no trigger.
//!
//! Stands in for `ExecSimpleRelationUpdate`.

use super::forming::{TOAST_THRESHOLD, Unmovable, check_defaults, next_version, put_together};
use super::validity::Validity;
use super::{room, seal};
use crate::pg::catalog::Class;
use crate::pg::compat::{self, Update};
use crate::pg::heap::VacuumHeap;
use crate::pg::heap::columns::{Columns, Toasted, tuple_at};
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::inject;
use crate::pg::runtime::memory::{Arena, in_scratch_memory};
use crate::pg::storage::buffer::{Locked, Pinned, ReadWrite, Ring, Shared};
use model::Block;
use model::inspect::bloat::entries::Tid;
use model::layout::offsets::Offset;
use model::layout::page::ItemState;
use pgrx::pg_sys::{self, HTSV_Result, HeapTuple, LockTupleMode};

/// Why a row has stayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stayed<Why> {
    /// Another transaction has locked it, or our snapshot does not see it.
    Taken,
    /// It was updated or deleted since our snapshot. A newer one may find it free.
    Changed,
    Unmovable(Unmovable),
    /// The caller found no place for it.
    Unplaced(Why),
}

pub struct Mover<'h> {
    heap: &'h VacuumHeap,
    columns: Columns<'h>,
    executor: (*mut pg_sys::ResultRelInfo, *mut pg_sys::EState, *mut pg_sys::TupleTableSlot),
    /// `None` if nobody hears of the moves.
    validity: Option<Validity>,
    /// How much longer the rows have become whose values were stored anew.
    pub bytes_brought_in: usize,
    _memory: Arena,
}

impl<'h> Mover<'h> {
    /// Call it as the table's owner, inside `without_waiting`. The heap's lock must be kept until
    /// the transaction ends. `is_sent` is whether a subscriber may get the moves.
    pub fn begin(heap: &'h VacuumHeap, is_sent: bool) -> Self {
        let memory = Arena::new();
        Lock::Index.take(heap.oid(), Wait::Yes);
        // SAFETY: the relation is open and locked for writing. `drop` closes what is opened here.
        let executor = memory.enter(|| unsafe {
            // That flag would hide our XID from every snapshot.
            assert_eq!((*pg_sys::MyProc).statusFlags & pg_sys::PROC_IN_VACUUM as u8, 0);
            assert!(!heap.class.is_toast && !heap.class.is_catalog());
            // A subscriber could not apply an update that has no key.
            pg_sys::CheckCmdReplicaIdentity(heap.raw(), pg_sys::CmdType::CMD_UPDATE);
            let target = pg_sys::palloc0(size_of::<pg_sys::ResultRelInfo>()).cast();
            pg_sys::InitResultRelInfo(target, heap.raw(), 0, std::ptr::null_mut(), 0);
            pg_sys::ExecOpenIndices(target, false);
            for at in 0..(*target).ri_NumIndices as usize {
                refuse_invalid_unique(heap, &*(**(*target).ri_IndexRelationDescs.add(at)).rd_index);
            }
            let shape = heap.read(|entry| entry.rd_att);
            let slot = pg_sys::MakeSingleTupleTableSlot(shape, &raw const pg_sys::TTSOpsHeapTuple);
            (target, pg_sys::CreateExecutorState(), slot)
        });
        let (columns, validity) = (Columns::of(heap), is_sent.then(|| Validity::of(heap)));
        Self { heap, columns, executor, validity, bytes_brought_in: 0, _memory: memory }
    }

    /// The tuples on the page that are not dead for good, whether or not we can see them.
    pub fn occupants(&self, pin: &mut Pinned<ReadWrite>) -> Vec<Offset> {
        let page = pin.share();
        let tuples = page.page().items().filter(|(_, item)| item.state() == ItemState::Normal);
        let is_occupant = |&offset: &Offset| {
            let (mut tuple, horizon) =
                (tuple_at(self.heap, &page, offset), pg_sys::FirstNormalTransactionId);
            // SAFETY: the tuple is on the locked page. The horizon only tells the dead apart.
            let state =
                unsafe { pg_sys::HeapTupleSatisfiesVacuum(&mut tuple, horizon, page.buffer()) };
            ![HTSV_Result::HEAPTUPLE_DEAD, HTSV_Result::HEAPTUPLE_RECENTLY_DEAD].contains(&state)
        };
        tuples.map(|(offset, _)| offset).filter(is_occupant).collect()
    }

    /// Takes a row off its page, and returns where it has landed. `place` names a block for a tuple
    /// of the given length, but somebody else may fill that first. The page may be left sealed.
    pub fn move_row<Why: Send>(
        &mut self,
        (pin, offset): (&mut Pinned<ReadWrite>, Offset),
        place: impl FnOnce(usize) -> Result<Block, Why>,
    ) -> Result<Block, Stayed<Why>> {
        in_scratch_memory(|| {
            let mut tuple = self.copy(pin, offset).ok_or(Stayed::Taken)?;
            // SAFETY: the copy is this heap's, and lasts as long as the scratch memory.
            let (origin, is_free, length) = unsafe {
                let origin = (*tuple).t_self;
                let is_free =
                    u32::from((*(*tuple).t_data).t_infomask) & pg_sys::HEAP_XMAX_INVALID != 0;
                if self.columns.have_changed() {
                    tuple = next_version(self.heap, &mut self.columns, tuple)
                        .map_err(Stayed::Unmovable)?;
                }
                (origin, is_free, (*tuple).t_len as usize)
            };
            let block = place(length).map_err(Stayed::Unplaced)?;
            // SAFETY: as above.
            unsafe { self.check(tuple, (pin.block(), offset)) }?;
            // Before the lock, so that the seal's page image is the only one.
            // The server may compress a long tuple until it fits.
            if room::on_page(pin) >= length || length > TOAST_THRESHOLD as usize {
                seal::seal(self.heap, pin);
            }
            // A lock costs a WAL record, and only spares the update a wait.
            if !is_free {
                self.lock(origin)?;
            }
            room::aim_at(self.heap, block);
            // SAFETY: the tuple is a copy of that row.
            unsafe { self.update(origin, tuple) }
        })
    }

    /// Stores some of a row's TOASTed values anew, and returns the row's new block. `place` keeps
    /// those in the list that are to move, and names a block of `toast` for the first chunk.
    pub fn move_values<Why: Send>(
        &mut self,
        (pin, offset): (&mut Pinned<ReadWrite>, Offset),
        toast: &VacuumHeap,
        place: impl FnOnce(&mut Vec<Toasted>) -> Result<Block, Why>,
    ) -> Result<Block, Stayed<Why>> {
        in_scratch_memory(|| {
            let old = self.copy(pin, offset).ok_or(Stayed::Taken)?;
            // SAFETY: the copy is this heap's, and lasts as long as the scratch memory.
            let found = Vec::from_iter(unsafe { self.columns.take_apart(old) }.toasted());
            let mut wanted = found.clone();
            let block = place(&mut wanted).map_err(Stayed::Unplaced)?;
            wanted.retain(|value| !value.is_dropped);
            if wanted.iter().any(|value| value.is_plain) {
                return Err(Stayed::Unmovable(Unmovable::PlainValue));
            }
            // SAFETY: each of these datums is a pointer to chunks, which our snapshot protects.
            // The server would reuse a pointer, but stores a fetched value again.
            unsafe {
                check_defaults(old, put_together(&mut self.columns)).map_err(Stayed::Unmovable)?;
                self.check(old, (pin.block(), offset))?;
                let (origin, length) = ((*old).t_self, (*put_together(&mut self.columns)).t_len);
                // Before the values are read, or a row that is updated often would be gone.
                self.lock(origin)?;
                for value in found.iter().filter(|value| wanted.contains(value)) {
                    let datum = &mut self.columns.datums[value.column];
                    *datum = pg_sys::detoast_external_attr(datum.cast_mut_ptr()).into();
                }
                let new = put_together(&mut self.columns);
                room::aim_at(toast, block);
                let landed = self.update(origin, new)?;
                // The server has toasted a copy, so only the page knows how long the row is now.
                let offset = pgrx::itemptr::item_pointer_get_offset_number(&(*new).t_self);
                let mut pin = Pinned::read(self.heap, landed, &Ring::new(0));
                let stored = pin.share().page().item(offset).map_or(0, |item| item.length());
                self.bytes_brought_in += stored.saturating_sub(length as usize);
                Ok(landed)
            }
        })
    }

    /// # Safety
    /// `row` is a copy of the row at `place`.
    unsafe fn check<Why>(&self, row: HeapTuple, place: Tid) -> Result<(), Stayed<Why>> {
        // SAFETY: the caller's promise.
        let holds = |validity: &Validity| unsafe { validity.holds_for(self.executor, row) };
        let is_valid = self.validity.as_ref().is_none_or(holds);
        is_valid.then_some(()).ok_or(Stayed::Unmovable(Unmovable::Invalid(place)))
    }

    /// The row on the page that has this TOASTed value. It was at `hint`, but an update changes a
    /// row's place and keeps its values.
    pub fn owner_of(
        &mut self,
        value: u32,
        (pin, hint): (&mut Pinned<ReadWrite>, Offset),
    ) -> Option<Offset> {
        let page = pin.share();
        let mut offsets = [hint].into_iter().chain(page.page().items().map(|(offset, _)| offset));
        offsets.find(|&offset| {
            self.visible(&page, offset).is_some()
                && self.columns.read(&page, offset).toasted().any(|own| own.id == value)
        })
    }

    /// `None` unless our snapshot sees a tuple there, which nobody can then remove.
    fn visible(&self, page: &Locked<Shared>, offset: Offset) -> Option<pg_sys::HeapTupleData> {
        page.page().item(offset).filter(|item| item.state() == ItemState::Normal)?;
        let mut tuple = tuple_at(self.heap, page, offset);
        // SAFETY: the tuple is on the locked page. This takes no predicate lock, so we are never
        // the reader in a serialization failure.
        let is_visible = unsafe {
            let snapshot = pg_sys::GetActiveSnapshot();
            pg_sys::HeapTupleSatisfiesVisibility(&mut tuple, snapshot, page.buffer())
        };
        is_visible.then_some(tuple)
    }

    fn copy(&self, pin: &mut Pinned<ReadWrite>, offset: Offset) -> Option<HeapTuple> {
        let page = pin.share();
        let mut tuple = self.visible(&page, offset)?;
        // SAFETY: the tuple is on the locked page.
        Some(unsafe { pg_sys::heap_copytuple(&mut tuple) })
    }

    /// Foreign keys can go on checking the row. Only if a value that is stored anew is part of a
    /// key does the update want more, and may then wait.
    fn lock<Why>(&self, t_self: pg_sys::ItemPointerData) -> Result<(), Stayed<Why>> {
        let mut tuple = pg_sys::HeapTupleData { t_self, ..Default::default() };
        let (mut buffer, mut failure) = Default::default();
        // SAFETY: `copy` has found a tuple there. The routine always returns a pin.
        let result = unsafe {
            let (heap, command) = (self.heap.raw(), pg_sys::GetCurrentCommandId(true));
            let (mode, skip) =
                (LockTupleMode::LockTupleNoKeyExclusive, pg_sys::LockWaitPolicy::LockWaitSkip);
            let result = pg_sys::heap_lock_tuple(
                heap,
                &mut tuple,
                command,
                mode,
                skip,
                false,
                &mut buffer,
                &mut failure,
            );
            pg_sys::ReleaseBuffer(buffer);
            result
        };
        match result {
            pg_sys::TM_Result::TM_Ok => Ok(()),
            pg_sys::TM_Result::TM_Updated | pg_sys::TM_Result::TM_Deleted => Err(Stayed::Changed),
            _ => Err(Stayed::Taken),
        }
    }

    /// # Safety
    /// Our snapshot sees the row at `origin`, and `new` has its values.
    unsafe fn update<Why>(
        &mut self,
        origin: pg_sys::ItemPointerData,
        new: HeapTuple,
    ) -> Result<Block, Stayed<Why>> {
        // SAFETY: the caller's promise. No index keeps what its expressions have returned.
        unsafe {
            inject::point("shrink_row", pgrx::itemptr::item_pointer_get_block_number(&origin));
            match compat::update_row(self.executor, origin, new) {
                Update::Done => {}
                Update::Overtaken => return Err(Stayed::Changed),
                // The check would be a trigger's, at the commit. So the caller rolls back.
                Update::Unchecked => {
                    let message =
                        format!("a row of {} is part of a deferred conflict", self.heap.name());
                    Error::new(Code::ERRCODE_LOCK_NOT_AVAILABLE, message, "Try again later.")
                        .raise()
                }
            }
            if let Some(expressions) = (*self.executor.1).es_per_tuple_exprcontext.as_ref() {
                pg_sys::MemoryContextReset(expressions.ecxt_per_tuple_memory);
            }
            Ok(pgrx::itemptr::item_pointer_get_block_number(&(*new).t_self))
        }
    }
}

impl Drop for Mover<'_> {
    fn drop(&mut self) {
        let (target, estate, slot) = self.executor;
        if !std::thread::panicking() {
            // SAFETY: made by `begin`.
            unsafe {
                pg_sys::ExecCloseIndices(target);
                pg_sys::ExecDropSingleTupleTableSlot(slot);
                pg_sys::FreeExecutorState(estate);
            }
        }
    }
}

/// Its build failed, perhaps on duplicates, of which the second to move would be an error.
fn refuse_invalid_unique(heap: &VacuumHeap, index: &pg_sys::FormData_pg_index) {
    if index.indisunique && !index.indisvalid {
        let name = Class::require(index.indexrelid).name;
        Error::new(
            Code::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            format!("cannot shrink {}, whose unique index {name} is invalid", heap.name()),
            "Drop the index, or rebuild it with REINDEX INDEX CONCURRENTLY.",
        )
        .raise();
    }
}
