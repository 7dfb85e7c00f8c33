-- Deletes, HOT updates and updates of an indexed column, each to a tenth or a twentieth of the rows
-- all over the table. One index has about 400 duplicates of each key.
CREATE TABLE t (id bigint, customer int, amount int, note char(40)) WITH (fillfactor = 90);
INSERT INTO t SELECT i, hashint4(i) % (:rows / 800 + 1), 0, '' FROM generate_series(1, :rows) i;
ALTER TABLE t ADD PRIMARY KEY (id);
CREATE INDEX ON t (customer);
VACUUM FREEZE t;
UPDATE t SET amount = 1 WHERE abs(hashint8(id) % 20) = 0;
UPDATE t SET customer = customer + 1 WHERE abs(hashint8(id) % 20) = 1;
DELETE FROM t WHERE abs(hashint8(id) % 20) IN (2, 3);
