//! The model's readings of real pages, against the server's own routines, and the safe layer's
//! own guards.

#[pgrx::pg_schema]
#[allow(clippy::module_inception, reason = "pgrx looks for its tests in a schema of this name")]
mod tests {
    use crate::pg::catalog::Class;
    use crate::pg::heap::Heap;
    use crate::pg::heap::xact_log::XactLog;
    use crate::pg::process::lock::{Lock, Wait};
    use crate::pg::process::watch::Watch;
    use crate::pg::runtime::{error, memory::in_scratch_memory};
    use crate::pg::stats::aging;
    use crate::pg::storage::buffer::{Locked, Pinned, Ring, Shared};
    use crate::pg::storage::relation::Relation;
    use model::layout::heap_page::{HEAP_ONLY, HOT_UPDATED, Tuple, XMAX_IS_MULTI};
    use model::layout::offsets::Offset;
    use model::layout::page::ItemState;
    use model::layout::xid::{Cutoffs, Xid};
    use model::survey::Survey;
    use pgrx::pg_sys::{self, HTSV_Result::*};
    use pgrx::{Spi, pg_test};

    /// What becomes of a row. Rows are named by TID, so that a statement hints no other row.
    const FATES: [&str; 11] = [
        "SELECT FROM {t} WHERE {row}",
        "DELETE FROM {t} WHERE {row}",
        "UPDATE {t} SET n = 1 WHERE {row}",
        "UPDATE {t} SET id = -id WHERE {row}",
        "SELECT FROM {t} WHERE {row} FOR UPDATE",
        "SELECT FROM {t} WHERE {row} FOR KEY SHARE",
        "SELECT FROM {t} WHERE {row} FOR SHARE; SAVEPOINT s; SELECT FROM {t} WHERE {row} FOR UPDATE",
        "SELECT FROM {t} WHERE {row} FOR SHARE; SAVEPOINT s; UPDATE {t} SET n = 1 WHERE {row}",
        "SELECT FROM {t} WHERE {row} FOR SHARE; SAVEPOINT s; DELETE FROM {t} WHERE {row}; ROLLBACK TO s",
        "INSERT INTO {t} VALUES (0, 0)",
        "INSERT INTO {t} VALUES (0, 1); DELETE FROM {t} WHERE ctid > '(0,80)' AND (id, n) = (0, 1)",
    ];

    /// A test runs in one transaction, so other connections to this server write the table.
    fn elsewhere(connection: &str, sql: &str) {
        Spi::run_with_args("SELECT dblink_exec($1, $2)", &[connection.into(), sql.into()]).unwrap();
    }

    fn connect(name: &str) {
        let address = "format('host=%s port=%s dbname=%s user=%s',
            current_setting('unix_socket_directories'), current_setting('port'),
            current_database(), current_user)";
        Spi::run(&format!("SELECT dblink_connect('{name}', {address})")).unwrap();
    }

    /// One page with every fate in a committed, an aborted and a running transaction, on rows
    /// that are frozen and rows that are not.
    fn table_of_every_fate(name: &str) -> Heap {
        // Tests run side by side, and each makes the extension in its own transaction.
        Spi::run("SELECT pg_advisory_xact_lock(1); CREATE EXTENSION dblink").unwrap();
        connect("ended");
        connect("running");
        let fill = |from: usize| {
            format!("INSERT INTO {name} SELECT generate_series({from}, {from} + 39), 0")
        };
        elsewhere(
            "ended",
            &format!("CREATE TABLE {name} (id int, n int) WITH (autovacuum_enabled = off)"),
        );
        elsewhere("ended", &format!("CREATE INDEX ON {name} (id)"));
        elsewhere(
            "ended",
            &format!(
                "BEGIN; TRUNCATE {name}; COPY {name} FROM PROGRAM 'seq -f %g,0 40' (FORMAT csv, FREEZE); COMMIT"
            ),
        );
        elsewhere("ended", &fill(41));
        elsewhere("running", "BEGIN");
        for first in [1, 41] {
            let mut rows = first..;
            for fate in FATES {
                let mut sql = || {
                    let row = format!("ctid = '(0,{})'", rows.next().unwrap());
                    fate.replace("{t}", name).replace("{row}", &row)
                };
                let on = |end: &str, sql: String| {
                    format!("BEGIN; SET LOCAL enable_seqscan = off; {sql}; {end}")
                };
                elsewhere("ended", &on("COMMIT", sql()));
                elsewhere("ended", &on("ROLLBACK", sql()));
                elsewhere("running", &format!("{}; SAVEPOINT next", sql()));
            }
        }
        let oid = Spi::get_one::<pg_sys::Oid>(&format!("SELECT '{name}'::regclass::oid"));
        let relation = Relation::open(oid.unwrap().unwrap(), Lock::Inspect, Wait::Yes).unwrap();
        Heap::new(relation).unwrap()
    }

    fn servers_item(page: &Locked<Shared>, offset: Offset) -> pg_sys::ItemIdData {
        // SAFETY: the page is locked, and the callers' offsets are on it.
        unsafe { *pg_sys::PageGetItemId(page.raw_page(), offset) }
    }

    fn servers_tuple(heap: &Heap, page: &Locked<Shared>, offset: Offset) -> pg_sys::HeapTupleData {
        let item = servers_item(page, offset);
        let mut tuple = pg_sys::HeapTupleData {
            t_len: item.lp_len(),
            t_tableOid: heap.oid(),
            t_data: page.raw_page().wrapping_add(item.lp_off() as usize).cast(),
            ..Default::default()
        };
        tuple.t_self.ip_posid = offset;
        tuple
    }

    fn tuples<'a>(page: &'a Locked<Shared>) -> impl Iterator<Item = (Offset, Tuple<'a>)> {
        let normal = page.page().items().filter(|(_, item)| item.state() == ItemState::Normal);
        normal.map(|(offset, item)| (offset, Tuple::at(page.page(), item).unwrap()))
    }

    #[pg_test]
    fn line_pointers_and_headers_read_as_the_servers_do() {
        let heap = table_of_every_fate("headers");
        let mut pin = Pinned::read(&heap, 0, &Ring::new(0));
        let page = pin.share();
        // SAFETY: the page is locked.
        let count = unsafe { pg_sys::PageGetMaxOffsetNumber(page.raw_page()) };
        assert_eq!(page.page().item_count(), usize::from(count));
        for (offset, item) in page.page().items() {
            let theirs = servers_item(&page, offset);
            assert_eq!(item.state() as u32, theirs.lp_flags());
            assert_eq!(item.position() as u32, theirs.lp_off());
        }
        let mut kinds = [0; 4];
        for (offset, tuple) in tuples(&page) {
            let (xact, header) = (tuple.xact_fields(), servers_tuple(&heap, &page, offset).t_data);
            // SAFETY: the header is on the locked page.
            unsafe {
                let fields = (*header).t_choice.t_heap;
                assert_eq!((xact.xmin.0, xact.xmax), (fields.t_xmin.into(), fields.t_xmax.into()));
                assert_eq!(xact.infomask, (*header).t_infomask);
                assert_eq!(tuple.infomask2(), (*header).t_infomask2);
                assert_eq!(tuple.successor(), (*header).t_ctid.ip_posid);
                let xmin = Xid(pg_sys::htup::HeapTupleHeaderGetXmin(header).into());
                assert_eq!(xact.unfrozen_xmin(), Some(xmin).filter(|xmin| xmin.is_normal()));
            }
            let flags = tuple.infomask2();
            let frozen = xact.unfrozen_xmin().is_none();
            let is =
                [frozen, xact.has(XMAX_IS_MULTI), flags & HOT_UPDATED != 0, flags & HEAP_ONLY != 0];
            kinds.iter_mut().zip(is).for_each(|(count, is)| *count += u32::from(is));
        }
        assert!(kinds.iter().all(|&count| count >= 6), "{kinds:?}");
    }

    /// Surveys first, since the server's verdicts set hints. Returns those, with their offsets.
    fn compare(heap: &Heap, page: &Locked<Shared>, oldest: Xid) -> Vec<(Offset, u32)> {
        let mut cutoffs: Cutoffs = aging::cutoffs(heap, false, Default::default()).0;
        cutoffs.oldest.xid = oldest;
        let mut survey = Survey::new(cutoffs, oldest);
        XactLog::new(heap).survey(heap, page, &mut survey);
        let before: Vec<_> =
            tuples(page).map(|(offset, tuple)| (offset, tuple.xact_fields())).collect();
        let judge = |&(offset, xact): &(Offset, model::layout::heap_page::XactFields)| {
            let mut tuple = servers_tuple(heap, page, offset);
            // SAFETY: the tuple is on this buffer, which is locked.
            let (verdict, infomask) = unsafe {
                let verdict =
                    pg_sys::HeapTupleSatisfiesVacuum(&mut tuple, oldest.0.into(), page.buffer());
                (verdict, (*tuple.t_data).t_infomask)
            };
            // The server also hints that a multixact has ended.
            let extra = if xact.has(XMAX_IS_MULTI) { pg_sys::HEAP_XMAX_INVALID as u16 } else { 0 };
            let ours = xact.infomask | survey.hint(offset);
            assert_eq!(
                (ours | extra, ours & !infomask),
                (infomask | extra, 0),
                "hints of {offset}"
            );
            (offset, verdict)
        };
        let verdicts: Vec<_> = before.iter().map(judge).collect();
        let with = |wanted: &[u32]| -> Vec<Offset> {
            let found = verdicts.iter().filter(|(_, verdict)| wanted.contains(verdict));
            found.map(|(offset, _)| *offset).collect()
        };
        assert_eq!(survey.dead[..], with(&[HEAPTUPLE_DEAD]), "at {oldest:?}");
        assert_eq!(survey.found.recently_dead as usize, with(&[HEAPTUPLE_RECENTLY_DEAD]).len());
        let live = with(&[HEAPTUPLE_LIVE, HEAPTUPLE_DELETE_IN_PROGRESS]);
        assert_eq!(survey.found.live as usize, live.len());
        verdicts
    }

    #[pg_test]
    fn the_survey_judges_and_hints_as_the_server_does_at_every_horizon() {
        let heap = table_of_every_fate("verdicts");
        let mut pin = Pinned::read(&heap, 0, &Ring::new(0));
        let page = pin.share();
        let masks =
            || tuples(&page).map(|(_, tuple)| tuple.xact_fields().infomask).collect::<Vec<_>>();
        let unhinted = masks();
        let first = heap.frozen_horizon().xid.0;
        // SAFETY: reads a counter.
        let next = unsafe { pg_sys::ReadNextFullTransactionId() }.value as u32;
        let mut seen = std::collections::BTreeSet::new();
        for oldest in first..=next {
            seen.extend(compare(&heap, &page, Xid(oldest)).into_iter().map(|(_, verdict)| verdict));
        }
        assert_eq!(seen.len(), 5, "the page lacks a kind of tuple: {seen:?}");
        assert_ne!(masks(), unhinted);
    }

    fn any_class() -> Class {
        Class::require(pg_sys::RelationRelationId)
    }

    #[pg_test(error = "a watch was started inside another")]
    fn a_watch_cannot_be_nested() {
        drop(Watch::start(None, true, &any_class(), []));
        let _outer = Watch::start(None, true, &any_class(), []);
        let inner = error::catch(|| Watch::start(None, false, &any_class(), []));
        pgrx::error!("{}", inner.err().expect("it is refused").message);
    }

    #[pg_test]
    fn a_ring_that_leaves_scratch_memory_is_not_freed_with_it() {
        let mut ring = None;
        in_scratch_memory(|| ring = Some(Ring::new(256)));
        // SAFETY: the strategy is one of the server's chunks.
        unsafe {
            let owner = pg_sys::GetMemoryChunkContext(ring.as_ref().unwrap().raw().cast());
            assert!(owner == pg_sys::TopMemoryContext);
        }
    }
}
