-- One UUID key, and a fifth of the rows deleted all over the table.
CREATE TABLE t (id uuid, n int, pad char(40));
INSERT INTO t SELECT md5(i::text)::uuid, i, '' FROM generate_series(1, :rows) i;
ALTER TABLE t ADD PRIMARY KEY (id);
VACUUM FREEZE t;
DELETE FROM t WHERE hashint4(n) % 5 = 0;
