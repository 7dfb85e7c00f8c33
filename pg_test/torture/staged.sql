-- The tables of the staged scenes, and what is done to them. Nothing here uses vacuum_ext.

-- `turn` has an index, so that no update is HOT: a page with a chain to mend is never postponed.
CREATE TABLE moved_in_run (id int PRIMARY KEY, turn int DEFAULT 0, pad text DEFAULT rpad('', 900));
CREATE INDEX ON moved_in_run (turn);
CREATE TABLE moved_between_windows (LIKE moved_in_run INCLUDING ALL);
INSERT INTO moved_in_run SELECT generate_series(1, 120);
INSERT INTO moved_between_windows SELECT generate_series(1, 120);

-- Updates each row until it has left its page. Returns how many took an aborted updater along.
CREATE FUNCTION move_rows(rel regclass, ids int[]) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    id int;
    origin tid;
    place tid;
    places tid[];
BEGIN
    FOREACH id IN ARRAY ids LOOP
        EXECUTE format('SELECT ctid FROM %s WHERE id = $1', rel) INTO STRICT origin USING id;
        LOOP
            EXECUTE format('UPDATE %s SET turn = turn + 1 WHERE id = $1 RETURNING ctid', rel)
            INTO STRICT place USING id;
            EXIT WHEN (place::text::point)[0] <> (origin::text::point)[0];
        END LOOP;
        places := places || place;
    END LOOP;
    RETURN (
        WITH marked AS MATERIALIZED (
            SELECT t_xmax FROM oracle.items(rel)
            WHERE multi AND format('(%s,%s)', block, lp)::tid = ANY (places))
        SELECT count(*) FROM marked, pg_get_multixact_members(t_xmax) WHERE mode = 'nokeyupd');
END $$;

-- Wide, so that a few rows bloat an index.
CREATE FUNCTION wide(n int) RETURNS text RETURN rpad(md5(n::text), 300);

CREATE TABLE swapped (id int PRIMARY KEY, key text UNIQUE DEFERRABLE INITIALLY DEFERRED, note text);
CREATE TABLE upserted (id int, key text UNIQUE, note text);
CREATE INDEX ON swapped (note);
CREATE INDEX ON upserted (note);
INSERT INTO swapped SELECT i, wide(i), wide(i) FROM generate_series(1, 40) i;

-- Leaves rows behind a gap, and every index with more pages than it needs.
CREATE PROCEDURE bloat(rel regclass) LANGUAGE plpgsql SET wal_consistency_checking = '' AS $$
BEGIN
    EXECUTE format('INSERT INTO %s SELECT i, wide(i), wide(i) FROM generate_series(101, 220) i', rel);
    EXECUTE format('UPDATE %s SET note = note WHERE id < 20', rel);
    EXECUTE format('DELETE FROM %s WHERE id > 100', rel);
END $$;

-- Between the two updates, both rows have the same key.
CREATE PROCEDURE swap(one int, other int) LANGUAGE plpgsql AS $$
DECLARE
    spare text := key FROM swapped WHERE id = one;
BEGIN
    UPDATE swapped SET key = (SELECT key FROM swapped WHERE id = other) WHERE id = one;
    UPDATE swapped SET key = spare WHERE id = other;
END $$;

CREATE PROCEDURE upsert(n int) LANGUAGE sql AS $$
    INSERT INTO upserted VALUES (n, wide(n), wide(n)) ON CONFLICT (key) DO UPDATE SET id = n
$$;

-- What no scene may change.
CREATE FUNCTION wrong_rows() RETURNS SETOF text LANGUAGE sql
SET enable_indexscan = off SET enable_bitmapscan = off AS $$
    SELECT format('%s has %s rows, and %s keys', name, rows, keys) FROM (
        SELECT 'moved_in_run', count(*), count(DISTINCT id), 120 FROM moved_in_run UNION ALL
        SELECT 'moved_between_windows', count(*), count(DISTINCT id), 120 FROM moved_between_windows UNION ALL
        SELECT 'swapped', count(*), count(DISTINCT key), 40 FROM swapped UNION ALL
        SELECT 'upserted', count(*), count(DISTINCT key), count(*) FROM upserted
    ) counts (name, rows, keys, expected)
    WHERE rows <> expected OR keys <> expected
$$;
