//! Looks inside tables. Nothing here dirties a page, writes WAL or needs a primary.

pub mod advice;
pub mod bloat;
pub mod blockers;
pub mod changes;
pub mod damage;
pub mod forecast;
pub mod heaps;
pub mod map_check;
pub mod pressure;
pub mod rival;
pub mod selection;
pub mod upkeep;

use crate::pg::check_for_interrupts;
use crate::pg::runtime::inject;
use crate::pg::storage::buffer::{Pinned, ReadOnly, Ring, Source};
use crate::pg::storage::reader::Reader;
use model::Block;

/// Room to read ahead in, and too little to evict the application's pages.
const RING_KB: u32 = 1024;
/// How many block numbers are held at a time.
const BATCH: usize = 4096;
/// For so few, reading ahead costs more than it saves: on 18 it wakes an I/O worker.
const FEW: usize = 4;

/// Pins each of `blocks` in turn, and hands it on with what came beside its number.
fn read_pages<T>(
    source: &impl Source<Access = ReadOnly>,
    mut blocks: impl Iterator<Item = (Block, T)>,
    mut each: impl FnMut(Pinned, T),
) {
    let ring = Ring::new(RING_KB);
    loop {
        let (batch, extras): (Vec<_>, Vec<_>) = blocks.by_ref().take(BATCH).unzip();
        if batch.is_empty() {
            return;
        }
        let pins: &mut dyn Iterator<Item = Pinned> = match batch.len() <= FEW {
            true => &mut batch.iter().map(|&block| Pinned::read(source, block, &ring)),
            false => &mut Reader::new(source, &ring, &batch),
        };
        for (pin, extra) in pins.zip(extras) {
            check_for_interrupts();
            inject::point("inspect_page", pin.block());
            each(pin, extra);
        }
    }
}
