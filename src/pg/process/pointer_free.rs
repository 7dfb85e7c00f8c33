//! Which types may live in shared memory, which each process maps at an address of its own.

use super::usage::Usage;
use crate::pg::Oid;
use model::inspect::lookout::Lookout;
use model::layout::xid::{Cutoffs, Horizon, Xid};
use model::policy::aging::OwnAges;
use model::policy::strategy::{IndexCleanup, Strategy};
use model::policy::throttle::{Mode, Rate, Sharing};
use model::team::blocks::Dealer;
use model::team::claims::Claims;
use model::team::gate::Gate;
use model::team::ranges::Span;
use pgrx::pg_sys::IndexBulkDeleteResult;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

/// # Safety
/// The type holds no pointer, reference or function. `pointer_free!` checks that field by field.
pub unsafe trait PointerFree: Sync + 'static {}

/// Implements `PointerFree`, given every field of a struct, or every variant of an enum.
macro_rules! pointer_free {
    ($type:ident { $($field:ident),* $(,)? }) => {
        pointer_free!(@check $type, $type { $($field),* } => [$($field),*]);
    };
    ($type:ident: $($variant:ident $({ $($field:ident),* })?)|+) => {
        pointer_free!(@check $type, $($type::$variant { $($($field),*)? } => [$($($field),*)?]),+);
    };
    (@check $type:ident, $($pattern:pat => [$($field:ident),*]),+) => {
        #[allow(unsafe_code)]
        // SAFETY: the match below builds only if it names every field, and each is free of pointers.
        unsafe impl $crate::pg::process::pointer_free::PointerFree for $type {}
        const _: fn(&$type) = |value| match value {
            $($pattern => { $($crate::pg::process::pointer_free::check($field);)* })+
        };
    };
}
pub(crate) use pointer_free;

pub fn check<T: PointerFree>(_: &T) {}

macro_rules! vouch_for {
    ($($type:ty),*) => {
        // SAFETY: numbers, or types made of nothing else.
        $(unsafe impl PointerFree for $type {})*
    };
}

vouch_for!(bool, u16, u32, u64, usize, f64, AtomicBool, AtomicU32, AtomicU64);
vouch_for!(Duration, Instant, Oid, IndexBulkDeleteResult, Usage);
vouch_for!(Claims, Cutoffs, Gate, Horizon, IndexCleanup, Mode, OwnAges, Rate, Span, Strategy);
vouch_for!(Dealer, Lookout, Sharing, Xid);

// SAFETY: a container that adds no pointer of its own.
unsafe impl<T: PointerFree> PointerFree for Option<T> {}
// SAFETY: as above.
unsafe impl<T: PointerFree, const N: usize> PointerFree for [T; N] {}
// SAFETY: as above.
unsafe impl<A: PointerFree, B: PointerFree> PointerFree for (A, B) {}
