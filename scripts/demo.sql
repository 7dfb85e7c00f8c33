\echo '== A vacuum in parallel'
\echo 'Loading two million orders. Then most of an old batch is cancelled, and the newest are shipped.'
CREATE TABLE orders (id bigint, customer int, status char(7), note char(40));
INSERT INTO orders SELECT i, i % 50000, 'open', '' FROM generate_series(1, 2000000) i;
ALTER TABLE orders ADD PRIMARY KEY (id);
CREATE INDEX ON orders (customer);
VACUUM FREEZE orders;
DELETE FROM orders WHERE id BETWEEN 300000 AND 700000 AND id % 4 <> 0;
UPDATE orders SET status = 'shipped' WHERE id > 1700000;
\echo

\set ECHO queries
CREATE EXTENSION vacuum_ext;
SELECT * FROM vacuum_ext.vm_map('orders', height => 8);
SELECT relation, outcome, strategy, workers, pages_scanned, tuples_removed, elapsed_ms
FROM vacuum_ext.vacuum('orders', workers => 3);
SELECT * FROM vacuum_ext.vm_map('orders', height => 8);
\set ECHO none

\echo '== A purge, whose vacuum reads only a part of the index'
\echo 'Loading two million events.'
CREATE TABLE events (id bigint, body char(20));
INSERT INTO events SELECT i, '' FROM generate_series(1, 2000000) i;
ALTER TABLE events ADD PRIMARY KEY (id);
VACUUM FREEZE events;
\echo

\set ECHO queries
DELETE FROM events WHERE id <= 60000;
SELECT lp_dead_freed, index_pages_read, pg_relation_size('events_pkey') / 8192 AS index_pages, elapsed_ms
FROM vacuum_ext.vacuum('events');

\echo '== Giving space back, online and in place'
SELECT relation, pg_size_pretty(bytes) AS size, wasted_percent, remedy FROM vacuum_ext.bloat('orders');
CALL vacuum_ext.shrink('orders');
SELECT relation, pg_size_pretty(bytes) AS size, wasted_percent, remedy FROM vacuum_ext.bloat('orders');

\echo '== The nightly job, and what an alert would look at'
CALL vacuum_ext.maintain(databases => '{*}', time_budget => '1 minute');
SELECT outcome, tables_due, tables_done, tables_left FROM vacuum_ext.job_history;
SELECT severity, check_name, database, subject, problem FROM vacuum_ext.health();
