-- :tables tables of :rows rows, a third of them deleted. The catalogs have been vacuumed.
SELECT format('CREATE TABLE t%s (id int PRIMARY KEY, k int, note text)', n),
       format('INSERT INTO t%s SELECT i, i %% 1000, md5(i::text) FROM generate_series(1, %s) i', n, :rows),
       format('DELETE FROM t%s WHERE id %% 3 = 0', n)
FROM generate_series(1, :tables) n \gexec
SELECT format('VACUUM ANALYZE %s', oid::regclass) FROM pg_class WHERE relkind = 'r' AND oid < 16384 \gexec
