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

\echo '== What the nightly job would do, and the job itself'
DELETE FROM events WHERE id % 10 = 0;
SELECT relation, action, pg_size_pretty(wal_bytes) AS wal, duration FROM vacuum_ext.preview(tables => '{public.*}');
CALL vacuum_ext.maintain(name => 'nightly', tables => '{public.*}', time_budget => '1 minute');
SELECT outcome, tables_done, pg_size_pretty(wal_bytes) AS wal, date_trunc('ms', finished_at) - date_trunc('ms', started_at) AS took
FROM vacuum_ext.job_history;

\echo '== The launcher keeps a queue clean'
CREATE TABLE queue (id bigserial PRIMARY KEY, payload char(200));
SELECT vacuum_ext.start();
\set ECHO none
\echo 'Each second 10,000 jobs come and go. Without a vacuum, that would add 2 MB.'
\pset tuples_only on
\pset format unaligned
SELECT step FROM generate_series(1, 10) round, unnest(ARRAY[
    $$INSERT INTO queue (payload) SELECT '' FROM generate_series(1, 10000)$$,
    $$DELETE FROM queue$$,
    $$DO 'BEGIN PERFORM pg_stat_force_next_flush(); END'$$,
    $$DO 'BEGIN PERFORM pg_sleep(1); END'$$,
    $$SELECT format('The queue takes %s. Vacuums by the launcher: %s, by autovacuum: %s.',
          pg_size_pretty(pg_relation_size(relid)), vacuum_count, autovacuum_count)
      FROM pg_stat_user_tables WHERE relname = 'queue'$$]) WITH ORDINALITY AS steps (step, place)
ORDER BY round, place \gexec
\pset tuples_only off
\pset format aligned
\echo

\set ECHO queries
\echo '== What an alert would look at'
SELECT severity, check_name, database, subject, problem FROM vacuum_ext.health();
