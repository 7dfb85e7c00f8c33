//! The files in `monitoring/`: their SQL runs as `pg_monitor`, and has what they name.

use super::bloated;
use crate::support::Row;

const COLLECTOR: &str = include_str!("../../../monitoring/vacuum_ext.collector.yml");
const RULES: &str = include_str!("../../../monitoring/vacuum_ext.rules.yml");

/// What follows `key` on its line.
fn field<'a>(entry: &'a str, key: &str) -> Option<&'a str> {
    entry.split_once(&format!(" {key}: "))?.1.lines().next()
}

#[test]
fn every_metric_has_its_columns_and_every_alert_its_metric() {
    let (cluster, db) = bloated(&[], &["a"]);
    db.run("CREATE ROLE watcher LOGIN IN ROLE pg_monitor; CALL vacuum_ext.maintain(tables => '{a, gone}')");
    let watcher = cluster.connect_to("postgres", "watcher");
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
    let alerts = RULES.split("\n      -").skip(1).map(|rule| field(rule, "expr").unwrap());
    let is_known = |expr: &str| {
        series.iter().any(|(name, _)| expr.split([' ', '(', ')']).any(|word| word == *name))
    };
    assert_eq!(alerts.map(is_known).collect::<Vec<_>>(), [true; 5]);
    let warnings = series[0].1.iter().filter(|row| row.int("level") == 1);
    assert_eq!(Vec::from_iter(warnings.map(|row| row.text("check_name"))), ["last_job"]);
}
