//! Which minor releases have the interface that we are built for.

use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::settings;
use pgrx::pg_sys;

/// The oldest release of each major version whose interface is the one that we call.
/// 15.8 gave `heap_page_prune` another argument, and the releases of November 2024 made the
/// in-place update of `pg_class` safe against a concurrent `GRANT`.
const OLDEST_RELEASES: [u32; 4] = [150_009, 160_005, 170_001, 180_000];

fn oldest_supported(built_for: u32) -> u32 {
    let same_major = |release: &u32| release / 10_000 == built_for / 10_000;
    OLDEST_RELEASES.into_iter().find(same_major).expect("a supported major version")
}

/// Refuses a server whose minor version would take our calls for something else.
pub fn check_server_version() {
    let (running, oldest) = (settings::server_version(), oldest_supported(pg_sys::PG_VERSION_NUM));
    if running < oldest {
        let spell = |version: u32| format!("{}.{}", version / 10_000, version % 10_000);
        Error::new(
            Code::ERRCODE_FEATURE_NOT_SUPPORTED,
            format!("vacuum_ext does not work with PostgreSQL {}", spell(running)),
            format!("Update the server to {} or a later minor release.", spell(oldest)),
        )
        .raise();
    }
}
