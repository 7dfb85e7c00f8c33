-- JSON documents under a GIN and a trigram index that grew with them. A twentieth are deleted all over.
CREATE EXTENSION pg_trgm;
CREATE TABLE t (id int PRIMARY KEY, doc jsonb, title text);
CREATE INDEX ON t USING gin (doc);
CREATE INDEX ON t USING gin (title gin_trgm_ops);
INSERT INTO t SELECT i, jsonb_build_object('kind', i % 20, 'user', abs(hashint4(i)) % 50000,
    'ref', left(md5(i::text), 10), 'tags', jsonb_build_array(i % 97, i % 1009)), left(md5('t' || i), 24)
FROM generate_series(1, :rows) i;
VACUUM FREEZE t;
DELETE FROM t WHERE hashint4(id) % 20 = 0;
