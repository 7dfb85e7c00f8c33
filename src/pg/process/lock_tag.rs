//! Names of heavyweight locks, which the server builds with macros.

use crate::pg::catalog::Class;
use pgrx::pg_sys::{self, LOCKTAG, LockTagType};

pub fn relation(class: &Class) -> LOCKTAG {
    LOCKTAG {
        locktag_field2: class.oid.to_u32(),
        ..in_database(LockTagType::LOCKTAG_RELATION, class.is_shared)
    }
}

pub fn relation_in(database: pg_sys::Oid, relation: pg_sys::Oid) -> LOCKTAG {
    LOCKTAG {
        locktag_field1: database.to_u32(),
        locktag_field2: relation.to_u32(),
        ..in_database(LockTagType::LOCKTAG_RELATION, true)
    }
}

/// Ours alone: the server never locks an extension with a sub-ID. Its method is that of advisory
/// locks, so that one for the session outlasts a rollback.
fn ours(kind: u16, object: u32, is_shared: bool) -> LOCKTAG {
    LOCKTAG {
        locktag_field2: pg_sys::ExtensionRelationId.to_u32(),
        locktag_field3: object,
        locktag_field4: kind,
        locktag_lockmethodid: pg_sys::USER_LOCKMETHOD as u8,
        ..in_database(LockTagType::LOCKTAG_OBJECT, is_shared)
    }
}

pub fn claim_on(class: &Class) -> LOCKTAG {
    ours(1, class.oid.to_u32(), class.is_shared)
}

/// Held while the job of this `run_id` runs. The view `job_history` looks for it.
pub fn job(run_id: i64) -> LOCKTAG {
    ours(2, run_id as u32, false)
}

/// Held while any job in the cluster rebuilds an index.
pub fn rebuild() -> LOCKTAG {
    ours(3, 0, true)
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
