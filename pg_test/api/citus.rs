//! A Citus coordinator with two workers, where the server has Citus.

use crate::support::{Cluster, Session, wait_for};

/// The nodes reach each other through their sockets only, and report to nobody.
const SETTINGS: [&str; 5] = [
    "shared_preload_libraries = 'citus, vacuum_ext'",
    "vacuum_ext.intercept_vacuum = on",
    "citus.enable_statistics_collection = off",
    "citus.node_conninfo = 'sslmode=disable'",
    "max_prepared_transactions = 30",
];

const SHARDS: &str =
    "(SELECT oid::regclass FROM pg_class WHERE relname ~ '^orders_[0-9]+$') s (shard)";

fn node() -> (Cluster, String) {
    let mut cluster = Cluster::start();
    let socket = cluster.connect().text("SHOW unix_socket_directories");
    // Citus wants the same extensions on every node, and creates them there itself.
    cluster.connect().run("DROP SCHEMA oracle CASCADE");
    cluster.stop();
    let own_address = format!("citus.local_hostname = '{socket}'");
    cluster.launch_with(&[&SETTINGS[..], &[&own_address]].concat());
    cluster.connect().run("CREATE EXTENSION citus");
    (cluster, socket)
}

/// What is on the pages of a worker's shards: their number, and their line pointers in use.
fn contents(worker: &Session) -> (i64, i64) {
    let items = format!(
        "SELECT count(*) FROM {SHARDS},
             generate_series(0, pg_relation_size(shard) / 8192 - 1) block,
             heap_page_items(get_raw_page(shard::text, block)) WHERE lp_flags <> 0"
    );
    (worker.int(&format!("SELECT count(*) FROM {SHARDS}")), worker.int(&items))
}

#[test]
#[cfg_attr(not(has_citus), ignore = "this server has no Citus")]
fn every_way_cleans_every_shard() {
    let nodes = [node(), node(), node()];
    let [db, workers @ ..] = nodes.each_ref().map(|(cluster, _)| cluster.connect());
    db.run(&format!("SELECT citus_set_coordinator_host('{}', 5432)", nodes[0].1));
    for (worker, (_, socket)) in workers.iter().zip(&nodes[1..]) {
        db.run(&format!("SELECT citus_add_node('{socket}', 5432)"));
        worker.run("SET citus.override_table_visibility = off; SET citus.show_shards_for_app_name_prefixes = '*'");
    }
    db.run(
        "CREATE TABLE orders (id int PRIMARY KEY, pad text);
         SELECT create_distributed_table('orders', 'id', shard_count => 4);
         INSERT INTO orders SELECT i, repeat('x', 100) FROM generate_series(1, 32000) i",
    );
    for call in ["SELECT vacuum_ext.vacuum", "CALL vacuum_ext.run"] {
        let refusal = db.refuses(&format!("{call}('orders')"), "42809");
        assert!(refusal.hint.starts_with("Run VACUUM public.orders"), "{refusal:?}");
    }

    let ways =
        ["VACUUM orders", "VACUUM", "SELECT run_command_on_workers('CALL vacuum_ext.maintain()')"];
    for (round, way) in (1..).zip(ways) {
        db.run(&format!("DELETE FROM orders WHERE id % {} <> 0; {way}", 1 << round));
        let [first, second] = workers.each_ref().map(contents);
        assert_eq!((first.0, second.0, first.1 + second.1), (2, 2, 32000 >> round), "{way}");
        for worker in &workers {
            let ours = "SELECT count(*) FROM vacuum_ext.history
                        WHERE relation ~ '^public.orders_[0-9]+$' AND tuples_removed > 0";
            assert_eq!(worker.int(ours), 2 * round, "{way}");
        }
    }

    db.run("CREATE ROLE ann LOGIN; ALTER TABLE orders OWNER TO ann");
    // Citus hides the shards in `pg_class` from these connections.
    for role in ["postgres", "ann"] {
        let shards = "SELECT count(DISTINCT relid) FROM vacuum_ext.history WHERE relation ~ '^public.orders_'";
        assert_eq!(nodes[1].0.connect_to("postgres", role).int(shards), 2, "{role}");
    }

    db.run("SELECT run_command_on_all_nodes('SELECT vacuum_ext.start()')");
    for round in 4..=5 {
        db.run(&format!("DELETE FROM orders WHERE id % {} <> 0", 1 << round));
        wait_for("clean shards", || {
            let [first, second] = workers.each_ref().map(contents);
            (first.1 + second.1 == 32000 >> round).then_some(())
        });
    }
    for node in workers.iter().chain([&db]) {
        assert_eq!(node.text("SELECT concat(state, reason) FROM vacuum_ext.launcher"), "running");
    }
}
