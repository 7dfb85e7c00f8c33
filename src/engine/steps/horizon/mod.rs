//! What a run proves about the oldest IDs in a heap. `src/engine/README.md` has the argument.

pub mod evidence;
pub mod second_look;
