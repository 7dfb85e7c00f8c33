//! Seeded choices.

use std::hash::{DefaultHasher, Hash, Hasher};

pub struct Dice(DefaultHasher);

impl Dice {
    pub fn new(seed: impl Hash) -> Dice {
        let mut hasher = DefaultHasher::new();
        seed.hash(&mut hasher);
        Dice(hasher)
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        self.0.write_u8(0);
        self.0.finish() % bound
    }

    pub fn one_in(&mut self, chances: u64) -> bool {
        self.below(chances) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }
}
