-- A pgbench-shaped table after scattered updates to one row in a thousand.
CREATE TABLE t (aid int, bid int, abalance int, filler char(84));
INSERT INTO t SELECT g, g / 100000, 0, '' FROM generate_series(1, :rows) g;
ALTER TABLE t ADD PRIMARY KEY (aid);
VACUUM FREEZE t;
SELECT setseed(0.1);
UPDATE t SET abalance = 1
WHERE aid IN (SELECT (random() * :rows)::int FROM generate_series(1, :rows / 1000));
