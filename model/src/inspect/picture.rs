//! Draws the visibility map in ASCII, which every server encoding has.

use super::runs::{Run, State};
use crate::Block;

const LEGEND: &str = ". frozen   - visible   modified: + under 10%   o under 50%   # 50% or more";

#[derive(Clone, Copy, Default)]
struct Cell {
    frozen: u32,
    visible: u32,
    modified: u32,
}

impl Cell {
    /// One modified page shows, however many others share its cell.
    fn glyph(&self) -> char {
        let pages = u64::from(self.frozen + self.visible + self.modified);
        match u64::from(self.modified) {
            0 if self.visible == 0 => '.',
            0 => '-',
            modified if modified * 10 < pages => '+',
            modified if modified * 2 < pages => 'o',
            _ => '#',
        }
    }

    fn add(&mut self, state: State, pages: u32) {
        match state {
            State::Frozen => self.frozen += pages,
            State::Visible => self.visible += pages,
            State::Modified => self.modified += pages,
        }
    }
}

pub struct Picture {
    pages: Block,
    width: u32,
    cell_pages: u32,
    cells: Vec<Cell>,
    total: Cell,
}

impl Picture {
    /// At most `height` lines of `width` cells, each of a whole number of pages.
    pub fn new(pages: Block, width: u32, height: u32) -> Self {
        let cell_pages = pages.div_ceil(width * height).max(1);
        let cells = vec![Cell::default(); pages.div_ceil(cell_pages) as usize];
        Self { pages, width, cell_pages, cells, total: Cell::default() }
    }

    pub fn add(&mut self, Run { first_block, last_block, state }: Run) {
        self.total.add(state, last_block - first_block + 1);
        for at in first_block / self.cell_pages..=last_block / self.cell_pages {
            let start = at * self.cell_pages;
            let end = start.saturating_add(self.cell_pages - 1);
            self.cells[at as usize].add(state, end.min(last_block) - start.max(first_block) + 1);
        }
    }

    /// A caption, the cells after the number of each line's first block, and the legend.
    pub fn lines(&self) -> Vec<String> {
        let (pages, Cell { frozen, visible, modified }) = (self.pages, self.total);
        let mut lines = vec![format!(
            "{pages} pages, {} to a character: {frozen} frozen, {visible} visible, {modified} modified",
            self.cell_pages
        )];
        let digits = pages.to_string().len();
        for (line, cells) in (0..).zip(self.cells.chunks(self.width as usize)) {
            let glyphs: String = cells.iter().map(Cell::glyph).collect();
            lines.push(format!("{:>digits$} |{glyphs}|", line * self.width * self.cell_pages));
        }
        lines.push(LEGEND.into());
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inspect::runs::tests::runs;
    use crate::layout::visibility_map::tests::map_bits;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_character_tells_of_its_own_blocks(
            map in map_bits(), width in 1u32..80, height in 1u32..20,
        ) {
            let mut picture = Picture::new(map.len() as u32, width, height);
            runs(&map, (0, map.len() as u32)).into_iter().for_each(|run| picture.add(run));
            let (lines, step) = (picture.lines(), picture.cell_pages as usize);
            prop_assert!(lines.len() <= height as usize + 2 && lines.iter().all(|l| l.is_ascii()));
            let mut block = 0;
            for line in &lines[1..lines.len() - 1] {
                let (number, glyphs) = line.trim_end_matches('|').split_once('|').unwrap();
                prop_assert_eq!(number.trim(), block.to_string());
                prop_assert!(glyphs.len() <= width as usize);
                for glyph in glyphs.chars() {
                    let cell = &map[block..map.len().min(block + step)];
                    let modified = cell.iter().filter(|&&bits| bits & 1 == 0).count();
                    prop_assert_eq!(glyph == '.', cell.iter().all(|&bits| bits == 3));
                    prop_assert_eq!("+o#".contains(glyph), modified > 0);
                    prop_assert_eq!(glyph == '#', modified * 2 >= cell.len());
                    block += cell.len();
                }
            }
            prop_assert_eq!(block, map.len());
        }
    }

    #[test]
    fn one_modified_page_shows_in_the_largest_table() {
        let last = Block::MAX - 1;
        let mut picture = Picture::new(Block::MAX, 7, 1);
        picture.add(Run { first_block: 0, last_block: last - 1, state: State::Frozen });
        picture.add(Run { first_block: last, last_block: last, state: State::Modified });
        assert_eq!(picture.lines()[1], "         0 |......+|");
    }
}
