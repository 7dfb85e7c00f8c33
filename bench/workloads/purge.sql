-- Events with keys that grow. The oldest are deleted, and already pruned to stubs.
CREATE TABLE t (id bigint, at timestamptz, tenant int, body text);
INSERT INTO t
SELECT i, '2026-01-01'::timestamptz + i * interval '1 s', abs(hashint4(i)) % 200, repeat('x', 20)
FROM generate_series(1, :rows) i;
ALTER TABLE t ADD PRIMARY KEY (id);
CREATE INDEX ON t (at);
VACUUM FREEZE t;
DELETE FROM t WHERE id <= :rows * 3 / 100;
VACUUM (INDEX_CLEANUP off) t;
