use super::findings::{Multixact, Status};
use super::forecast::Forecast;
use super::*;
use crate::layout::heap_page::*;
use crate::layout::page::{Builder, PAGE_SIZE};
use crate::layout::xid::Mxid;
use proptest::prelude::*;

const OLDEST: u32 = 1000;

/// Multiples of ten aborted. From 2000 on they are running; 997 and 1997 are not flushed.
struct Log;

impl Transactions for Log {
    fn status(&mut self, xid: Xid) -> Status {
        match xid.0 {
            2000.. => Status::Running,
            997 | 1997 => Status::Unflushed,
            id if id % 10 == 0 => Status::Aborted,
            _ => Status::Committed,
        }
    }

    fn multixact(&mut self, tuple: Tuple, cutoffs: &Cutoffs) -> Multixact {
        let xact = tuple.xact_fields();
        let updater = (!xact.xmax_only_locks()).then_some(Xid(xact.xmax));
        Multixact { updater, horizon: cutoffs.oldest, must_freeze: false }
    }
}

fn header(xmin: u32, xmax: u32, infomask: u16, infomask2: u16, next: Offset) -> [u8; 24] {
    let mut bytes = [0; 24];
    bytes[..4].copy_from_slice(&xmin.to_ne_bytes());
    bytes[XMAX_AT..][..4].copy_from_slice(&xmax.to_ne_bytes());
    bytes[CTID_OFFSET_AT..][..2].copy_from_slice(&next.to_ne_bytes());
    bytes[INFOMASK2_AT..][..2].copy_from_slice(&infomask2.to_ne_bytes());
    let infomask = infomask | if xmax == 0 { XMAX_INVALID } else { 0 };
    bytes[INFOMASK_AT..][..2].copy_from_slice(&infomask.to_ne_bytes());
    bytes
}

fn blank_survey() -> Box<Survey> {
    let at = |xid| Horizon { xid: Xid(xid), mxid: Mxid(1) };
    Survey::new(Cutoffs { table: at(100), oldest: at(OLDEST), freeze: at(500) }, Xid(500))
}

fn surveyed(tuples: &[[u8; 24]]) -> (Box<Survey>, Forecast) {
    let mut page = Builder::new(&[]);
    tuples.iter().for_each(|tuple| page.tuple(tuple));
    let mut survey = blank_survey();
    survey.read(Page(&page.bytes), &mut Log).unwrap();
    let forecast = survey.forecast(Page(&page.bytes));
    (survey, forecast)
}

#[test]
fn a_lock_never_kills_a_row() {
    for bits in [XMAX_LOCK_ONLY, XMAX_EXCL_LOCK, XMAX_LOCK_ONLY | XMAX_IS_MULTI] {
        let (survey, _) = surveyed(&[header(601, 602, bits, 0, 0)]);
        assert!(survey.all_visible() && !survey.all_frozen());
    }
}

#[test]
fn an_unflushed_commit_is_neither_hinted_nor_all_visible() {
    let (survey, _) = surveyed(&[header(997, 0, 0, 0, 0)]);
    assert_eq!((survey.hint(1), survey.all_visible(), survey.found.live), (0, false, 1));
    assert!(survey.found.awaits_flush);
    assert!(!surveyed(&[header(1997, 0, 0, 0, 0)]).0.found.awaits_flush, "the horizon holds it");
}

#[test]
fn an_id_from_before_relfrozenxid_is_left_to_the_server() {
    assert!(surveyed(&[header(51, 0, XMIN_COMMITTED, 0, 0)]).0.found.odd);
    assert!(surveyed(&[header(51, 0, XMIN_FROZEN, 0, 0)]).0.all_frozen());
}

#[test]
fn only_a_chain_that_dies_whole_leaves_a_stub() {
    let root = header(601, 602, 0, HOT_UPDATED, 2);
    let alive = surveyed(&[root, header(602, 0, 0, HEAP_ONLY, 0)]).1;
    assert_eq!((alive.removable, alive.stubs), (1, 0));
    let deleted = surveyed(&[root, header(602, 603, 0, HEAP_ONLY, 0)]).1;
    assert_eq!((deleted.removable, deleted.stubs), (2, 1));
    let aborted = [header(601, 610, 0, HOT_UPDATED, 2), header(610, 0, 0, HEAP_ONLY, 0)];
    assert_eq!(surveyed(&aborted).1, Forecast { removable: 1, recently_dead: 0, stubs: 0 });
    let late = [header(601, 1001, 0, HOT_UPDATED, 2), header(1001, 603, 0, HEAP_ONLY, 0)];
    assert_eq!(surveyed(&late).1, Forecast { removable: 2, recently_dead: 0, stubs: 1 });
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn dead_means_aborted_or_deleted_before_the_horizon(
        rows in prop::collection::vec((0usize..6, 0usize..7), 0..=MAX_HEAP_ITEMS),
    ) {
        const IDS: [u32; 7] = [301, 610, 701, 1001, 1010, 2001, 0];
        let rows: Vec<_> = rows.into_iter().map(|(min, max)| (IDS[min], IDS[max])).collect();
        let tuples: Vec<_> = rows.iter().map(|&(min, max)| header(min, max, 0, 0, 0)).collect();
        let is_dead = |(min, max): (u32, u32)| {
            min % 10 == 0 || (min < 2000 && max % 10 != 0 && max < OLDEST)
        };
        let (survey, _) = surveyed(&tuples);
        let dead: Vec<_> = (1..).zip(&rows).filter(|(_, r)| is_dead(**r)).map(|(o, _)| o).collect();
        prop_assert_eq!(&*survey.dead, &dead[..]);
        let kept = rows.iter().filter(|row| !is_dead(**row)).flat_map(|&(min, max)| [min, max]);
        let oldest = kept.filter(|&id| id != 0).fold(OLDEST, u32::min);
        prop_assert_eq!(survey.found.horizon.xid, Xid(oldest));
        prop_assert_eq!(survey.found.must_freeze, oldest < 500);
    }

    #[test]
    fn garbage_is_refused_or_read_within_bounds(
        noise in prop::collection::vec(any::<u8>(), 257),
        items in 0u16..400,
    ) {
        let mut bytes: [u8; PAGE_SIZE] = std::array::from_fn(|at| noise[at % 257]);
        bytes[12..14].copy_from_slice(&(24 + items * 4).to_ne_bytes());
        for at in (24..24 + usize::from(items) * 4).step_by(4) {
            bytes[at] &= 0xf8;
            bytes[at + 1] &= 0x9f;
        }
        let mut survey = blank_survey();
        if survey.read(Page(&bytes), &mut Log).is_ok() {
            prop_assert!(survey.forecast(Page(&bytes)).stubs <= u32::from(items));
        }
    }
}
