-- A table of :tables empty partitions, with no index.
CREATE TABLE t (id int, k int) PARTITION BY LIST (id);
SELECT format('CREATE TABLE t%s PARTITION OF t FOR VALUES IN (%1$s)', n) FROM generate_series(1, :tables) n \gexec
SELECT format('VACUUM ANALYZE %s', oid::regclass) FROM pg_class WHERE relkind = 'r' AND oid < 16384 \gexec
