-- Partial indexes of 90%, 30% and 10% of the rows, and a fifth of the rows deleted.
CREATE TABLE t (a int, b int, c int);
INSERT INTO t SELECT i, i, i FROM generate_series(1, :rows) i;
CREATE INDEX ON t (a) WHERE a % 100 < 90;
CREATE INDEX ON t (b) WHERE b % 100 < 30;
CREATE INDEX ON t (c) WHERE c % 100 < 10;
DELETE FROM t WHERE a % 5 = 0;
