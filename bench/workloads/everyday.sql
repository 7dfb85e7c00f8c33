-- Orders with random keys and five indexes. A few rows all over have changed, and queries have pruned them.
CREATE TABLE t (id uuid, customer int, email text, placed timestamptz, status smallint, note text);
INSERT INTO t SELECT md5(i::text)::uuid, abs(hashint4(i)) % 500000, left(md5('e' || i), 12) || '@example.com',
    '2026-01-01'::timestamptz + i * interval '1 s', i % 5, repeat('x', 60)
FROM generate_series(1, :rows) i;
ALTER TABLE t ADD PRIMARY KEY (id);
CREATE INDEX ON t (customer);
CREATE INDEX ON t (email);
CREATE INDEX ON t (placed);
CREATE INDEX ON t (status, placed);
VACUUM FREEZE t;
UPDATE t SET status = 9 WHERE id IN (SELECT md5((abs(hashint4(i)) % :rows)::text)::uuid FROM generate_series(1, 1000) i);
DELETE FROM t WHERE id IN (SELECT md5((abs(hashint4(-i)) % :rows)::text)::uuid FROM generate_series(1, 200) i);
VACUUM (INDEX_CLEANUP off) t;
