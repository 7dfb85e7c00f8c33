//! Reads the server's own views as the caller, who therefore learns only what they would show.

use super::call;
use crate::pg::runtime::{settings, text};
use pgrx::pg_sys;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Runs a constant `query`, whose `$1` is `parameter` as `jsonb`. Needs an active snapshot.
pub fn select<Row: DeserializeOwned>(query: &'static str, parameter: &impl Serialize) -> Vec<Row> {
    let sql = text::to_server(&format!("SELECT to_json(result) FROM ({query}) result"));
    let parameter = serde_json::to_value(parameter).expect("a parameter is plain data");
    // SAFETY: one argument of the declared type. The rows are copied out before SPI frees them,
    // and after an error the abort ends the connection.
    settings::with(c"search_path", c"pg_catalog, pg_temp", || unsafe {
        pg_sys::SPI_connect();
        let (mut types, mut datum) =
            (pg_sys::JSONBOID, call::to_datum(&parameter, pg_sys::JSONBOID));
        let no_nulls = std::ptr::null();
        let status = pg_sys::SPI_execute_with_args(
            sql.as_ptr(),
            1,
            &mut types,
            &mut datum,
            no_nulls,
            true,
            0,
        );
        assert_eq!(status, pg_sys::SPI_OK_SELECT as i32);
        let table = &*pg_sys::SPI_tuptable;
        let rows = (0..table.numvals as usize)
            .map(|at| {
                text::from_server(pg_sys::SPI_getvalue(*table.vals.add(at), table.tupdesc, 1))
            })
            .map(|json| serde_json::from_str(&json).expect("the query gives the row's fields"))
            .collect();
        pg_sys::SPI_finish();
        rows
    })
}

/// The statement that this connection runs, and the settings that it has made for itself.
pub fn of_connection() -> (String, Vec<(String, String)>) {
    #[derive(Deserialize)]
    struct Connection {
        query: Option<String>,
        settings: Option<Vec<(String, String)>>,
    }
    // The query runs under a search path of our own.
    const QUERY: &str = "
        SELECT left(current_query(), 1000) AS query, json_agg(ARRAY[name, setting]) AS settings
        FROM pg_show_all_settings()
        WHERE source IN ('client', 'session') AND context IN ('user', 'superuser')
          AND name !~ '^(client_encoding|search_path|transaction_(isolation|read_only|deferrable))$'";
    let Connection { query, settings: made } = select(QUERY, &()).remove(0);
    let path = settings::chosen_search_path().map(|path| ("search_path".into(), path));
    (query.unwrap_or_default(), made.into_iter().flatten().chain(path).collect())
}
