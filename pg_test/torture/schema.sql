-- The tables of the torture test, and what its writers do to them. Nothing here uses vacuum_ext.

CREATE SEQUENCE ids;

-- Every transaction books what it adds to a table, or takes from it, on its writer's own row.
CREATE TABLE ledger (
    name text, writer int, rows bigint NOT NULL, amount bigint NOT NULL, commits bigint NOT NULL,
    PRIMARY KEY (name, writer)
);

CREATE TABLE bare (
    id bigint DEFAULT nextval('ids'),
    amount int DEFAULT random() * 1000,
    kind int DEFAULT random() * 7,
    -- Wide, so that a few inserts split a leaf.
    key text DEFAULT rpad(md5(random()::text), 200),
    body text
) WITH (fillfactor = 80);

CREATE TABLE trees (LIKE bare INCLUDING DEFAULTS, PRIMARY KEY (id));
CREATE INDEX ON trees (key);
CREATE INDEX ON trees (kind);
CREATE INDEX ON trees (id, key) WHERE kind < 4;

CREATE TABLE methods (
    LIKE bare INCLUDING DEFAULTS,
    tags int[] DEFAULT ARRAY[random() * 7],
    place point DEFAULT point(round(random() * 2), round(random() * 2)),
    word text DEFAULT repeat(round(random() * 7)::text, 40)
) WITH (fillfactor = 25); -- Long enough for several ranges, and so for several index rounds.
CREATE INDEX ON methods USING hash (kind);
CREATE INDEX ON methods USING gin (tags) WITH (gin_pending_list_limit = 64);
CREATE INDEX ON methods USING gist (place);
CREATE INDEX ON methods USING spgist (word);
CREATE INDEX ON methods USING brin (id) WITH (pages_per_range = 2);

CREATE TABLE toasted (LIKE bare INCLUDING DEFAULTS, PRIMARY KEY (id));
ALTER TABLE toasted ALTER body SET STORAGE external, ALTER body SET DEFAULT repeat('toast', 450);

-- Filled now and then, with more dead items than the smallest maintenance_work_mem holds.
CREATE TABLE large (LIKE bare INCLUDING DEFAULTS, PRIMARY KEY (id));
ALTER TABLE large ALTER body SET STORAGE plain, ALTER key DROP DEFAULT, ALTER kind DROP DEFAULT;
-- Its posting trees have several leaves.
CREATE INDEX ON large USING gin ((ARRAY[-1, id / 6 % 2, 2 + id % 997])) WITH (gin_pending_list_limit = 64);

INSERT INTO ledger
SELECT name, writer, 0, 0, 0
FROM unnest('{bare,trees,methods,toasted,large}'::text[]) name, generate_series(0, 7) writer;

-- `change` returns what each row adds to the count and to the sum.
CREATE PROCEDURE book(rel text, who int, change text) LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format(
        'WITH change (rows, amount) AS (%s)
         UPDATE ledger SET (rows, amount) = (
             SELECT ledger.rows + coalesce(sum(rows), 0), ledger.amount + coalesce(sum(amount), 0)
             FROM change)
         WHERE name = $1 AND writer = $2', change)
    USING rel, who;
END $$;

-- A query for up to `count` neighbours in the heap, in an index, or at the table's end.
CREATE FUNCTION some_rows(rel text, count int, lock text) RETURNS text
RETURN format('ARRAY(SELECT ctid FROM %I %s LIMIT %s FOR %s SKIP LOCKED)', rel,
    (ARRAY[format('WHERE ctid >= ''(%s,0)''', floor(random() * oracle.pages(rel::regclass))),
           format('WHERE key >= %L ORDER BY key', md5(random()::text)),
           format('WHERE kind = %s', floor(random() * 8)),
           'ORDER BY id', 'ORDER BY ctid DESC'])[1 + floor(random() * 5)],
    count, lock);

-- Keeps the table at about `size` rows.
CREATE PROCEDURE write(rel text, who int, action text, size int) LANGUAGE plpgsql AS $$
DECLARE
    count int := 1 + random() ^ 3 * size / 6;
BEGIN
    IF action = 'resize' THEN
        action := CASE WHEN (SELECT sum(rows) FROM ledger WHERE name = rel) < size * (0.5 + random())
                       THEN 'insert' ELSE 'delete' END;
    END IF;
    CASE action
    WHEN 'insert' THEN
        CALL book(rel, who, format(
            'INSERT INTO %I SELECT FROM generate_series(1, %s) RETURNING 1, amount', rel, count));
    WHEN 'delete' THEN
        DECLARE rows text := some_rows(rel, count, 'UPDATE'); BEGIN
            CALL book(rel, who, format(
                'DELETE FROM %I WHERE ctid = ANY (%s) RETURNING -1, -amount', rel, rows));
        END;
    WHEN 'update', 'rekey' THEN
        DECLARE rows text := some_rows(rel, 1 + count / 3, 'NO KEY UPDATE'); BEGIN
            CALL book(rel, who, format(
                'UPDATE %I SET amount = amount + 1 %s WHERE ctid = ANY (%s) RETURNING 0, 1', rel,
                CASE action WHEN 'rekey' THEN ', key = DEFAULT, kind = DEFAULT, body = DEFAULT' END,
                rows));
        END;
    WHEN 'share', 'key share' THEN
        EXECUTE 'SELECT ' || some_rows(rel, 1 + count / 3, action);
    END CASE;
END $$;

CREATE PROCEDURE add_to_large(rows int) LANGUAGE plpgsql SET wal_consistency_checking = '' AS $$
BEGIN
    CALL book('large', 0, format($q$
        INSERT INTO large (body) SELECT CASE WHEN i %% 360 < 60 THEN repeat('x', 4000) END
        FROM generate_series(1, %s) i RETURNING 1, amount $q$, rows));
END $$;

CREATE PROCEDURE fill_large() LANGUAGE plpgsql SET wal_consistency_checking = '' AS $$
BEGIN
    CALL add_to_large(36000);
    CALL book('large', 0, $q$
        DELETE FROM large WHERE id % 2 = 1 OR currval('ids') - id BETWEEN 12000 AND 22000
        RETURNING -1, -amount $q$);
END $$;

-- In any snapshot, a table holds what the ledger says, however it is read.
CREATE FUNCTION imbalance(rel text) RETURNS SETOF text LANGUAGE plpgsql
SET enable_seqscan = on SET enable_bitmapscan = off AS $$
DECLARE
    probe record;
    booked text;
    found text;
BEGIN
    FOR probe IN
        SELECT * FROM (VALUES
            ('on', 'sum(rows), sum(amount)', 'count(*), coalesce(sum(amount), 0)',
             CASE rel WHEN 'toasted' THEN 'body = repeat(''toast'', 450)' ELSE 'true' END),
            ('off', 'sum(rows), sum(amount)', 'count(*), coalesce(sum(amount), 0)', 'id > 0'),
            ('off', 'sum(rows)', 'count(*)', 'kind >= 0')
        ) probes (sequential, books, totals, condition)
        -- The last reads the index alone. Replay does not wait for such a scan's pins.
        WHERE sequential = 'on' OR condition = 'id > 0' AND rel IN ('trees', 'toasted', 'large')
           OR rel = 'trees' AND NOT pg_is_in_recovery()
    LOOP
        PERFORM set_config('enable_seqscan', probe.sequential, true);
        EXECUTE format('SELECT (SELECT ROW(%s)::text FROM ledger WHERE name = $1),
                               (SELECT ROW(%s)::text FROM %I WHERE %s)',
                       probe.books, probe.totals, rel, probe.condition)
        INTO booked, found USING rel;
        IF booked <> found THEN
            RETURN NEXT format('%s WHERE %s has %s, the ledger %s', rel, probe.condition, found, booked);
        END IF;
    END LOOP;
    -- Each row has one of the two tags, so a TID that was lost or has been reused changes the count.
    IF rel = 'large' THEN
        SET LOCAL enable_bitmapscan = on;
        SET LOCAL enable_seqscan = off;
        RETURN QUERY SELECT format('GIN has %s rows of large, the ledger %s', tagged, rows) FROM
            (SELECT sum(rows) AS rows FROM ledger WHERE name = rel) books,
            (SELECT count(*) FROM unnest('{-1,0,1}'::bigint[]) tag, large
             WHERE ARRAY[-1, id / 6 % 2, 2 + id % 997] @> ARRAY[tag]) counted (tagged)
        WHERE tagged <> 2 * rows;
    END IF;
END $$;
