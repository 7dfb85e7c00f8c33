-- Just loaded, with no index. It is vacuumed with FREEZE.
CREATE TABLE t (aid int, bid int, abalance int, filler char(84));
INSERT INTO t SELECT g, g / 100000, 0, '' FROM generate_series(1, :rows) g;
