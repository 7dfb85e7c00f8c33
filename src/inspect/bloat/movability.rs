//! Whether a table's rows may be moved, given its order and its part in logical replication.

use crate::pg::catalog::replication::{Incoming, tracks_commit_times};
use crate::pg::heap::{Heap, Identity};
use crate::pg::index::inspected::Inspected;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::sql::views;
use serde::de::IgnoredAny;

/// Tools such as pglogical and Debezium choose their tables without a publication. Of a standby's
/// decoders, only their hold on the catalogs shows.
const OTHER_DECODERS: &str = "SELECT FROM pg_replication_slots
    WHERE database = current_database() AND plugin <> 'pgoutput'
        OR slot_type = 'physical' AND catalog_xmin IS NOT NULL";

pub enum Obstacle {
    /// Each has the index that relies on the order.
    Clustered(String),
    Brin(String),
    TwoWays,
    LastWriterWins,
    NoKey,
    NoIdentity,
    UnfitIdentity,
}

pub struct Movability {
    pub obstacle: Option<Obstacle>,
    /// Somebody may get each move as an update.
    pub is_sent: bool,
}

impl Movability {
    pub fn of(table: &Heap, incoming: Incoming, keep_order: bool) -> Self {
        let published = table.published_identity();
        let is_decoded =
            table.can_be_decoded() && !views::select::<IgnoredAny>(OTHER_DECODERS, &()).is_empty();
        let is_sent = published.is_some() || is_decoded;
        let indexes = || Inspected::of(table).filter(Inspected::is_valid);
        let name = |is_it: fn(&Inspected) -> bool| indexes().find(is_it).map(|i| i.name().into());
        let has_key = || indexes().any(|index| index.is_key_for_apply());
        let obstacle = match published {
            Some(_) if incoming.is_subscribed => Some(Obstacle::TwoWays),
            _ if incoming.has_other_origin && is_sent => Some(Obstacle::TwoWays),
            _ if incoming.has_other_origin && tracks_commit_times() => {
                Some(Obstacle::LastWriterWins)
            }
            Some(Identity::WholeRow) if !has_key() => Some(Obstacle::NoKey),
            Some(Identity::Nothing) => Some(Obstacle::NoIdentity),
            Some(Identity::Unfit) => Some(Obstacle::UnfitIdentity),
            _ if keep_order => (name(Inspected::is_clustered).map(Obstacle::Clustered))
                .or_else(|| name(|index| index.is_brin()).map(Obstacle::Brin)),
            _ => None,
        };
        Self { obstacle, is_sent }
    }
}

impl Obstacle {
    /// A clause that follows the table's name, and names nothing else.
    pub fn cause(&self) -> &'static str {
        match self {
            Self::Clustered(_) => "is clustered, and moving rows would undo their order",
            Self::Brin(_) => {
                "has a BRIN index, and moving rows would undo the order that it relies on"
            }
            Self::TwoWays => {
                "may be replicated both to and from this node, where a move could overwrite \
                 another node's change"
            }
            Self::LastWriterWins => {
                "may get changes from a replication origin that goes by commit time, for which a \
                 move could beat another node's change"
            }
            Self::NoKey => {
                "is published with REPLICA IDENTITY FULL and has no primary key, so a subscriber \
                 may read all of it for each move, or fail to compare its rows"
            }
            Self::NoIdentity => "publishes updates and has no replica identity",
            Self::UnfitIdentity => {
                "cannot be updated, since a publication's row filter or column list does not fit \
                 its replica identity"
            }
        }
    }

    pub fn refusal(&self, table: &str) -> Error {
        let hint = match self {
            Self::Clustered(index) | Self::Brin(index) => format!(
                "Rewrite it as vacuum_ext.bloat advises, or pass keep_order => false if queries \
                 through {index} may read more pages."
            ),
            Self::TwoWays | Self::LastWriterWins => {
                "Use VACUUM FULL or pg_repack, which change no row for replication.".into()
            }
            Self::UnfitIdentity => "Change the publication, or use VACUUM FULL.".into(),
            Self::NoKey | Self::NoIdentity => {
                "Give it a primary key as its REPLICA IDENTITY, on the subscribers too, or use \
                 VACUUM FULL."
                    .into()
            }
        };
        let message = format!("cannot shrink {table}, which {}", self.cause());
        let code = match self {
            Self::UnfitIdentity => Code::ERRCODE_INVALID_COLUMN_REFERENCE,
            _ => Code::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        };
        Error::new(code, message, hint)
    }
}
