-- Three indexes of one size, and a fifth of the rows deleted all over the table.
CREATE TABLE t (a int, b int, c int);
INSERT INTO t SELECT i, i, i FROM generate_series(1, :rows) i;
CREATE INDEX ON t (a);
CREATE INDEX ON t (b);
CREATE INDEX ON t (c);
DELETE FROM t WHERE a % 5 = 0;
