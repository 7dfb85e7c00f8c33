//! The arguments of `start`, as the store keeps them. Its fields are stored by name.

use crate::jobs::history::state::CHARTER;
use crate::pg::Oid;
use crate::pg::sql::store::log::Log;
use crate::pg::stats::autovacuum::Settings;
use model::policy::throttle::Rate;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// Without `max_cost_limit`, the rate may rise to this many times its usual.
const HEADROOM: u32 = 5;
const HIGHEST_COST_LIMIT: u32 = 10_000;

/// `None` means autovacuum's setting.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Charter {
    pub is_stopped: bool,
    /// Who had logged in, and whose rights the launcher works with.
    pub login: Oid,
    pub role: Oid,
    pub databases: Vec<String>,
    pub tables: Vec<String>,
    pub exclude: Vec<String>,
    /// For the patterns, if the caller had set one.
    pub search_path: Option<String>,
    pub jobs: Option<u32>,
    pub cost_delay_ms: Option<f64>,
    pub cost_limit: Option<u32>,
    pub max_cost_limit: Option<u32>,
    /// In bytes.
    pub max_wal_rate: Option<u64>,
    pub max_standby_lag: Option<u64>,
    pub reindex: bool,
}

impl Charter {
    pub fn read(state: &Log) -> Option<Self> {
        state.newest(CHARTER, |entry| entry.json("state")).flatten()
    }

    /// The caller has claimed the log.
    pub fn write(&self, state: &Log) {
        state.append(0, 1, &[(CHARTER, json!({ "state": self }))]);
    }

    /// What decides which tables of a database it does.
    pub fn scope(&self) -> impl PartialEq {
        (self.role, &self.tables, &self.exclude, &self.search_path)
    }

    /// By default, it and its runs leave half of the worker slots to others.
    pub fn jobs(&self, settings: &Settings) -> u32 {
        self.jobs.unwrap_or(settings.workers.min((settings.slots / 2).saturating_sub(2)).max(1))
    }

    /// The usual rate, and the highest cost limit.
    pub fn rates(&self, settings: &Settings) -> (Rate, u32) {
        let limit = self.cost_limit.unwrap_or(settings.rate.limit);
        let most = self.max_cost_limit.unwrap_or((limit * HEADROOM).min(HIGHEST_COST_LIMIT));
        let delay_ms = self.cost_delay_ms.unwrap_or(settings.rate.delay_ms);
        (Rate { delay_ms, limit: limit.min(most) }, most)
    }
}
