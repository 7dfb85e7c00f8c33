-- A table after a large delete and its vacuum. One row in :large_every has a TOASTed value.
CREATE TABLE t (id bigint, k int, pad text, n int, body text);
ALTER TABLE t ALTER body SET STORAGE external;
INSERT INTO t SELECT g, hashint4(g), rpad(g::text, 95), 0,
    CASE WHEN g % nullif(:large_every, 0) = 0 THEN repeat(md5(g::text), 200) END
FROM generate_series(1, :rows) g;
ALTER TABLE t ADD PRIMARY KEY (id);
CREATE INDEX ON t (k);
DELETE FROM t WHERE :deleted;
VACUUM ANALYZE t;
