use super::Strategy;
use super::*;
use crate::policy::past::IndexThen;
use crate::policy::search::Prospect;
use proptest::prelude::*;
use proptest::strategy::Strategy as Draw;

/// Owns what `Facts` borrows.
#[derive(Clone, Debug)]
struct Table {
    facts: Facts<'static>,
    indexes: Vec<IndexNow>,
    last_run: Option<LastRun>,
}

impl Table {
    fn choose(&self) -> Decision {
        choose(&Facts { indexes: &self.indexes, last_run: self.last_run.as_ref(), ..self.facts })
    }

    fn reaps(&self) -> bool {
        self.choose().strategy == Strategy::Complete
    }

    fn is_bypassed(&self) -> bool {
        self.facts.stub_pages * 50 < self.facts.pages.into() && !self.facts.partial
    }

    /// Leaves the `LastRun` that a run with this decision would.
    fn run(&mut self) -> Decision {
        let (decision, before) = (self.choose(), self.last_run.take().unwrap_or_default());
        if decision.strategy == Strategy::Complete {
            self.facts.stubs = 0;
        }
        let mut next = LastRun { stubs_left: self.facts.stubs, ..LastRun::default() };
        for (&index, &is_clean) in self.indexes.iter().zip(&decision.indexes) {
            before.carry(index, is_clean, Some(Spread::Scattered), &mut next);
        }
        self.last_run = Some(next);
        decision
    }
}

fn plain_btree(filenode: u32, pages: u32) -> IndexNow {
    IndexNow { filenode, pages, is_plain_btree: true, fillfactor: 90, search: Prospect::Never }
}

prop_compose! {
    /// A table under `auto` that has stubs and indexes. Its stubs can often wait.
    fn tables()(
        pages in 1u32..100_000, stub_share in 0.0f64..1.0, per_page in 1u32..40,
        rows in 1u64..200, capacity in 0u32..291, old_share in 0.0f64..1.0, is_known in prop::bool::weighted(0.9),
        sizes in prop::collection::vec((0.01f64..1.0, prop_oneof![Just(1.0), 0.9f64..1.0]), 1..6),
    ) -> Table {
        let stub_pages = (f64::from(pages) * stub_share).ceil().max(1.0) as u64;
        let stubs = stub_pages * u64::from(per_page);
        let sized = |then: bool| Vec::from_iter(sizes.iter().zip(1..).map(|(size, filenode)| {
            let share = size.0 * if then { size.1 } else { 1.0 };
            plain_btree(filenode, (f64::from(pages) * share) as u32 + 1)
        }));
        let known = |IndexNow { filenode, pages, .. }| {
            IndexThen { filenode, pages, spread: Some(Spread::Scattered) }
        };
        let (indexes, reads) = (sized(true).into_iter().map(known).collect(), Some(Default::default()));
        let stubs_left = (stubs as f64 * old_share) as u64;
        Table {
            facts: Facts {
                pages, stubs, stub_pages, fullest_page: per_page, capacity, reads,
                live_rows: u64::from(pages) * rows, ..Facts::default()
            },
            indexes: sized(false),
            last_run: is_known.then(|| LastRun { stubs_left, indexes, ..LastRun::default() }),
        }
    }
}

fn with_any_options() -> impl Draw<Value = Table> {
    use {IndexCleanup::*, Strategy::*, prop::sample::select};
    let requested = prop::option::of(select(vec![Complete, Selective, HeapOnly]));
    let options = (requested, select(vec![Auto, On, Off]), any::<[bool; 2]>());
    (tables(), options).prop_map(|(table, (requested, index_cleanup, [failsafe, partial]))| Table {
        facts: Facts { requested, index_cleanup, failsafe, partial, ..table.facts },
        ..table
    })
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn reap_needs_every_index_and_the_reason_has_the_numbers(table in with_any_options()) {
        let Decision { strategy, indexes, reason, .. } = table.choose();
        prop_assert_eq!(indexes.len(), table.indexes.len());
        prop_assert!(strategy != Strategy::Complete || !indexes.contains(&false));
        prop_assert!(strategy != Strategy::HeapOnly || !indexes.contains(&true));
        prop_assert!(reason.ends_with('.') && !reason.contains(". "), "{}", reason);
        let numbers = format!("{} stubs on {}", table.facts.stubs, table.facts.stub_pages);
        prop_assert!(reason.contains(&numbers), "{}", reason);
    }

    #[test]
    fn the_failsafe_comes_first_then_the_caller_then_the_table(table in with_any_options()) {
        let (facts, decision) = (&table.facts, table.choose());
        let expected = match (facts.failsafe, facts.requested, facts.index_cleanup) {
            (true, _, _) | (_, None, IndexCleanup::Off) => Strategy::HeapOnly,
            (_, Some(asked), _) => asked,
            (_, None, IndexCleanup::On) => Strategy::Complete,
            _ => return Ok(()),
        };
        prop_assert_eq!(decision.strategy, expected);
        // The scan collects no stubs on the strength of this forecast.
        if skips_indexes(facts.requested, facts.index_cleanup) {
            prop_assert!(!decision.indexes.contains(&true) && !decision.cleanup);
        }
    }

    #[test]
    fn auto_reaps_in_doubt_and_when_stubs_do_harm(table in tables(), harm in 0..10) {
        let mut table = table;
        prop_assume!(!table.is_bypassed());
        let facts = &mut table.facts;
        match harm {
            0 => table.last_run = None,
            1 => facts.partial = true,
            2 => facts.fullest_page = facts.capacity + 1,
            3 => facts.deletes = facts.stubs.div_ceil(2),
            4 => facts.stub_only_pages = facts.stub_pages.div_ceil(2),
            5 => facts.reads = None,
            6 => facts.reads = Some(IndexReads { entries: 1000, rows: 10 }),
            7 => facts.fullest_page = 100,
            8 => table.indexes.iter_mut().for_each(|index| index.is_plain_btree = false),
            _ => table.indexes.iter_mut().for_each(|index| index.filenode += 100),
        }
        prop_assert!(table.reaps());
    }

    #[test]
    fn an_index_is_skipped_only_if_its_dead_entries_were_scattered(
        table in tables(), spread in prop::option::of(Just(Spread::InRuns)),
    ) {
        let mut table = table;
        prop_assume!(table.last_run.is_some());
        table.last_run.iter_mut().for_each(|last_run| last_run.indexes[0].spread = spread);
        let may_bypass = spread.is_none() || table.facts.stubs <= 256;
        prop_assert_eq!(table.choose().indexes[0], !(table.is_bypassed() && may_bypass));
    }

    #[test]
    fn stubs_that_have_waited_enough_are_reaped_however_few(table in tables()) {
        let mut table = table;
        (table.facts.has_waited_enough, table.facts.pages) = (true, u32::MAX);
        prop_assert!(table.reaps());
    }

    #[test]
    fn more_pressure_never_means_less_work(table in tables(), at: prop::sample::Index, by in 1u32..99) {
        let mut worse = table.clone();
        worse.facts.fullest_page += by;
        if let Some(last_run) = &mut worse.last_run {
            let then = at.get_mut(&mut last_run.indexes);
            then.pages = then.pages.saturating_sub(by);
        }
        prop_assert!(worse.reaps() >= table.reaps());
        let (before, after) = (table.choose().indexes, worse.choose().indexes);
        prop_assert!(before.iter().zip(&after).all(|(before, after)| after >= before));
    }

    #[test]
    fn a_table_that_has_gone_quiet_is_reaped_by_the_second_run(table in tables()) {
        let mut table = table;
        prop_assume!(!table.is_bypassed());
        table.run();
        prop_assert!(table.reaps());
    }

    #[test]
    fn under_steady_churn_stubs_wait_nine_runs_at_most(table in tables()) {
        let (fresh, mut table) = (table.facts.stubs, table);
        prop_assume!(!table.is_bypassed());
        for _ in 0..30 {
            table.run();
            table.facts.stubs += fresh;
            prop_assert!(table.facts.stubs <= 9 * fresh);
        }
    }

    #[test]
    fn a_page_full_to_capacity_with_stubs_still_holds_its_rows(
        row_bytes in 24u32..8100, fillfactor in 10u32..=100,
    ) {
        let (capacity, slot) = (lp_dead_capacity(row_bytes, fillfactor), row_bytes.div_ceil(8) * 8 + 4);
        let fits = |rows: &u32| 24 + rows * slot + 8192 * (100 - fillfactor) / 100 <= 8192;
        let rows = (1..=291).take_while(fits).last().unwrap_or(1);
        prop_assert!(rows + capacity <= 291 && 24 + rows * slot + capacity * 4 <= 8192);
    }
}

#[test]
fn an_index_that_grew_in_a_leap_gets_no_tolerance_until_it_stands_still() {
    let reads = Some(IndexReads::default());
    let facts = Facts { pages: 2000, stub_pages: 2000, capacity: 100, reads, ..Facts::default() };
    let facts = Facts { live_rows: 300_000, ..facts };
    let indexes = [1, 2].map(|filenode| plain_btree(filenode, 1000)).to_vec();
    let mut table = Table { facts, indexes, last_run: None };
    let mut grow_to = |pages| {
        (table.indexes[0].pages, table.facts.stubs) = (pages, table.facts.stubs + 2000);
        table.run().indexes[0]
    };
    let vacuumed = [1000, 1020, 1021, 1022, 1060, 1060, 1061].map(&mut grow_to);
    assert_eq!(vacuumed, [true, false, true, false, true, false, true]);
    let until_reap = [1061, 1061, 1061, 1062].map(grow_to);
    assert_eq!(until_reap, [false, false, true, false]);
}

#[test]
fn an_index_is_vacuumed_before_leaves_with_little_room_fill() {
    let choice = |index_pages, fillfactor, stubs: u64| {
        let (pages, live_rows, reads) = (3847, 100_000, Some(IndexReads::default()));
        let facts = Facts { pages, live_rows, reads, capacity: 200, ..Facts::default() };
        let indexes = vec![IndexNow { fillfactor, ..plain_btree(1, index_pages) }];
        let mut table = Table { facts, indexes, last_run: None };
        table.run();
        (table.facts.stubs, table.facts.stub_pages) = (stubs, stubs.min(3500));
        table.choose().strategy
    };
    assert_eq!(choice(3050, 90, 10_000), Strategy::Selective);
    // Reap pays when the next run can then skip most pages.
    assert_eq!(choice(3050, 90, 1000), Strategy::Complete);
    // Too few to fill a leaf, narrower entries, and more room.
    assert_eq!(choice(3050, 90, 200), Strategy::HeapOnly);
    assert_eq!(choice(1500, 90, 10_000), Strategy::HeapOnly);
    assert_eq!(choice(3900, 70, 10_000), Strategy::HeapOnly);
}

#[test]
fn a_small_purge_is_worth_the_indexes_once_they_are_known_to_be_searchable() {
    let strategy = |searches: [Prospect; 2], stub_only_pages| {
        let indexes = searches.map(|search| IndexNow { search, ..plain_btree(1, 30_000) });
        let purge = Facts { pages: 90_000, stubs: 100_000, stub_pages: 900, ..Facts::default() };
        choose(&Facts { indexes: &indexes, stub_only_pages, ..purge }).strategy
    };
    assert_eq!(strategy([Prospect::Good; 2], 898), Strategy::Complete);
    assert_eq!(strategy([Prospect::Good; 2], 0), Strategy::HeapOnly);
    for other in [Prospect::Never, Prospect::LastResort, Prospect::Untried] {
        assert_eq!(strategy([Prospect::Good, other], 898), Strategy::HeapOnly);
    }
}
