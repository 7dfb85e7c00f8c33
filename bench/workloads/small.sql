-- 100 pages, one index, and a fifth of the rows deleted. Unlike the others it does not scale.
CREATE TABLE t (aid int PRIMARY KEY, bid int, abalance int, filler char(84));
INSERT INTO t SELECT g, 0, 0, '' FROM generate_series(1, 6100) g;
DELETE FROM t WHERE aid % 5 = 0;
