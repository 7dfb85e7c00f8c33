-- Events with keys that grow. The oldest are deleted, and already pruned to stubs.
\if :{?purged}
\else
    SELECT :rows * 3 / 100 AS purged \gset
\endif
CREATE TABLE t (id bigint, at timestamptz, tenant int, body text);
INSERT INTO t
SELECT i, '2026-01-01'::timestamptz + i * interval '1 s', abs(hashint4(i)) % 200, repeat('x', 20)
FROM generate_series(1, :rows) i;
\if :{?by_tenant}
    CREATE INDEX ON t (tenant, at);
\else
    ALTER TABLE t ADD PRIMARY KEY (id);
    CREATE INDEX ON t (at);
\endif
VACUUM FREEZE t;
DELETE FROM t WHERE id <= :purged;
VACUUM (INDEX_CLEANUP off) t;
