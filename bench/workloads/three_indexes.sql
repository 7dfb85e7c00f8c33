-- Three indexes, and the oldest 40% of the rows deleted.
CREATE TABLE t (a int, b varchar, c varchar);
INSERT INTO t SELECT i, repeat('a', 30) || i, repeat('a', 20) || i FROM generate_series(1, :rows) i;
CREATE INDEX ON t (a);
CREATE INDEX ON t (b);
CREATE INDEX ON t (c);
DELETE FROM t WHERE a < :rows * 0.4;
