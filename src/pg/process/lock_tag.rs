//! Names of heavyweight locks, which the server builds with macros.

use crate::pg::catalog::Class;
use pgrx::pg_sys::{self, LOCKTAG, LockTagType};

pub fn relation(class: &Class) -> LOCKTAG {
    LOCKTAG {
        locktag_field2: class.oid.to_u32(),
        ..in_database(LockTagType::LOCKTAG_RELATION, class.is_shared)
    }
}

/// Ours alone: the server never locks an extension with a sub-ID.
pub fn claim_on(class: &Class) -> LOCKTAG {
    LOCKTAG {
        locktag_field2: pg_sys::ExtensionRelationId.to_u32(),
        locktag_field3: class.oid.to_u32(),
        locktag_field4: 1,
        ..in_database(LockTagType::LOCKTAG_OBJECT, class.is_shared)
    }
}

/// Held while the job of this `run_id` runs. Its method is that of advisory locks, so that it
/// outlasts a rollback. The view `job_history` looks for it.
pub fn job(run_id: i64) -> LOCKTAG {
    LOCKTAG {
        locktag_field2: pg_sys::ExtensionRelationId.to_u32(),
        locktag_field3: run_id as u32,
        locktag_field4: 2,
        locktag_lockmethodid: pg_sys::USER_LOCKMETHOD as u8,
        ..in_database(LockTagType::LOCKTAG_OBJECT, false)
    }
}

pub fn database(oid: pg_sys::Oid) -> LOCKTAG {
    LOCKTAG {
        locktag_field2: pg_sys::DatabaseRelationId.to_u32(),
        locktag_field3: oid.to_u32(),
        ..in_database(LockTagType::LOCKTAG_OBJECT, true)
    }
}

pub fn database_horizon() -> LOCKTAG {
    in_database(LockTagType::LOCKTAG_DATABASE_FROZEN_IDS, false)
}

fn in_database(kind: LockTagType::Type, is_shared: bool) -> LOCKTAG {
    LOCKTAG {
        // SAFETY: set when the process connects.
        locktag_field1: if is_shared { 0 } else { unsafe { pg_sys::MyDatabaseId }.to_u32() },
        locktag_type: kind as u8,
        locktag_lockmethodid: pg_sys::DEFAULT_LOCKMETHOD as u8,
        ..Default::default()
    }
}
