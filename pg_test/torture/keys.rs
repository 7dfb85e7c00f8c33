//! Swaps under a deferred unique constraint, and upserts, while `shrink` rebuilds their indexes.
//! None may fail, whether the rebuild ends, runs out of time, or was ended by an earlier crash.

use std::sync::atomic::Ordering::SeqCst;

use super::staged::{self, Scene};
use crate::support::Dice;

const KEYS: u64 = 40;

pub fn rebuild(scene: &Scene, dice: &mut Dice) -> Option<()> {
    let totals = scene.round.totals;
    let (table, write, count): (_, fn(&Scene, &mut Dice) -> _, _) = match dice.one_in(2) {
        true => ("swapped", swap, &totals.swaps_in_rebuilds),
        false => ("upserted", upsert, &totals.upserts_in_rebuilds),
    };
    scene.ask(&scene.director, &format!("CALL bloat('{table}')"))?;
    scene.set_pauses(&["shrink_rebuild"], "shrink_impatient=on")?;
    let budget = dice.pick(&["100ms", "1s", "1s"]);
    let sql = format!("CALL vacuum_ext.shrink('{table}', workers => 0, time_budget => '{budget}')");
    let call = staged::start(&scene.caller, &sql);
    let invalid = format!(
        "SELECT count(*) FROM pg_index WHERE indrelid = '{table}'::regclass AND NOT indisvalid"
    );
    let (mut has_begun, mut reader_lasts) = (false, 0);
    while !call.is_finished() {
        if !has_begun && scene.pause()?.is_some() {
            (has_begun, reader_lasts) = (true, dice.pick(&[0, 5, 20]));
            // A reader keeps the old index in use after the swap. Earlier it would stop the truncation.
            if reader_lasts > 0 {
                scene.ask(&scene.holder, &format!("BEGIN; SELECT count(*) FROM {table}"))?;
            }
            scene.release_all()?;
        }
        let is_rebuilding = has_begun && scene.int(&scene.director, &invalid)? > 0;
        write(scene, dice)?;
        count.fetch_add(is_rebuilding.into(), SeqCst);
        if reader_lasts == 1 {
            scene.ask(&scene.holder, "COMMIT")?;
        }
        reader_lasts -= u32::from(reader_lasts > 0);
    }
    scene.judge(&sql, call.join().unwrap())?;
    if reader_lasts > 0 {
        scene.ask(&scene.holder, "COMMIT")?;
    }
    scene.release_all()?;
    // What a stopped rebuild has left must do no harm either.
    write(scene, dice)
}

/// One writer has the odd rows and one the even, so that they cannot deadlock.
fn swap(scene: &Scene, dice: &mut Dice) -> Option<()> {
    let swap = |first: u64| {
        let [one, other] = [(); 2].map(|()| first + 2 * dice.below(KEYS / 2));
        format!("CALL swap({one}, {other})")
    };
    at_once(scene, [1, 2].map(swap))
}

/// Both writers go for the same key, which is sometimes absent.
fn upsert(scene: &Scene, dice: &mut Dice) -> Option<()> {
    let key = 1 + dice.below(KEYS);
    if dice.one_in(2) {
        scene.ask(&scene.director, &format!("DELETE FROM upserted WHERE id = {key}"))?;
    }
    at_once(scene, [(); 2].map(|()| format!("CALL upsert({key})")))
}

fn at_once(scene: &Scene, [first, second]: [String; 2]) -> Option<()> {
    let pending = scene.writers[0].spawn(&first);
    scene.ask(&scene.writers[1], &second)?;
    scene.judge(&first, pending.finish()).map(drop)
}
