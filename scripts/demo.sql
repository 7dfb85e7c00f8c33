\echo 'Loading two million orders. Then an old batch is purged, and the newest are shipped.'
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
