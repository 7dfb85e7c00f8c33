//! The files in `monitoring/`: their SQL runs as `pg_monitor`, and has what they name.

use super::start;
use crate::support::Row;

const COLLECTOR: &str = include_str!("../../monitoring/vacuum_ext.collector.yml");
const RULES: &str = include_str!("../../monitoring/vacuum_ext.rules.yml");

const DASHBOARD: &str = include_str!("../../monitoring/vacuum_ext.dashboard.json");

/// What follows `key` on its line.
fn field<'a>(entry: &'a str, key: &str) -> Option<&'a str> {
    entry.split_once(&format!(" {key}: "))?.1.lines().next()
}

#[test]
fn every_metric_has_its_columns_and_every_alert_and_panel_its_metrics() {
    let (_cluster, db, watcher) = start(&[]);
    db.run("CHECKPOINT; CREATE TABLE a AS SELECT generate_series(1, 9000) id; DELETE FROM a");
    db.run("CALL vacuum_ext.maintain(tables => '{a, gone}'); CALL vacuum_ext.maintain(name => 'n', tables => '{a}')");
    db.run("SELECT vacuum_ext.start(tables => '{a}')");
    watcher.wait_until("SELECT count(time_left) > 0 FROM vacuum_ext.health()");
    let (metrics, queries) = COLLECTOR.split_once("\nqueries:").unwrap();
    let mut series: Vec<(&str, Vec<Row>)> = Vec::new();
    for metric in metrics.split("\n  -").skip(1) {
        let named = |name| queries.split("\n  -").find(|q| field(q, "query_name") == Some(name));
        let source = field(metric, "query_ref").map_or(metric, |name| named(name).unwrap());
        let rows = watcher.rows(source.split_once("query: |").unwrap().1);
        let list = |key| field(metric, key).map(|list| list.trim_matches(['[', ']']).split(", "));
        let mut keys = std::collections::HashSet::new();
        for row in &rows {
            list("values").unwrap().for_each(|value| _ = row.text(value).parse::<f64>().unwrap());
            let labels = list("key_labels").into_iter().flatten().map(|label| row.text(label));
            assert!(keys.insert(Vec::from_iter(labels)), "a series comes twice: {row:?}");
        }
        assert!(!rows.is_empty(), "{metric}");
        series.push((field(metric, "metric_name").unwrap(), rows));
    }
    for file in [RULES, DASHBOARD] {
        let words = file.split(|it: char| !it.is_alphanumeric() && it != '_');
        let used = Vec::from_iter(words.filter(|word| word.starts_with("vacuum_ext_")));
        let unknown = used.iter().filter(|word| series.iter().all(|(name, _)| name != *word));
        assert_eq!((used.len() > 5, Vec::from_iter(unknown)), (true, Vec::new()));
    }
    assert!(
        db.is(&format!(
            "SELECT jsonb_array_length($json${DASHBOARD}$json$::jsonb -> 'panels') > 5"
        ))
    );
    let warnings = series[0].1.iter().filter(|row| row.int("level") == 1);
    assert_eq!(Vec::from_iter(warnings.map(|row| row.text("check_name"))), ["last_job"]);
}
