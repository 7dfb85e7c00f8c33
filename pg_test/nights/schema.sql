-- The tables of the test of many nights, a day's work on each, and the queries that judge them.
-- Every choice is a hash of the seed and the day, so twins get the same work wherever rows lie.
CREATE TABLE calendar AS SELECT 0 AS seed, 0 AS day;
CREATE FUNCTION today() RETURNS int STABLE RETURN (SELECT day FROM calendar);
CREATE FUNCTION dice(salt int, id int, sides int) RETURNS int IMMUTABLE
RETURN (hashint8extended(id, salt) & 2147483647) % sides;

CREATE TABLE jobs (id serial PRIMARY KEY, state text, payload char(40)) WITH (fillfactor = 70);
CREATE INDEX ON jobs (id) WHERE state = 'ready';
INSERT INTO jobs (state, payload) SELECT 'ready', '' FROM generate_series(1, 20000);

CREATE TABLE schedule (id int PRIMARY KEY, due int, payload char(20)) WITH (fillfactor = 70);
INSERT INTO schedule SELECT i, i * 7919 % 20011, '' FROM generate_series(1, 20000) i;
CREATE INDEX ON schedule (due);

-- Whether its last pages are empty depends on where each day's rows happened to go. That differs for
-- good once one twin has had a night that the other missed, so `staging` is there for truncation.
CREATE TABLE events (id serial PRIMARY KEY, day int, payload char(100)) WITH (vacuum_truncate = false);
CREATE INDEX ON events (day);
CREATE INDEX ON events USING gist (int4range(id, id + 1));

CREATE TABLE staging (id int PRIMARY KEY, payload char(100));
INSERT INTO staging SELECT -i, '' FROM generate_series(1, 1000) i;

CREATE TABLE log (id serial, day int, line char(100)) WITH (autovacuum_freeze_max_age = 100000);
CREATE INDEX ON log USING brin (id) WITH (pages_per_range = 4);

-- Most updates are HOT. Only `stock` is read by index-only scans.
CREATE TABLE accounts (id int PRIMARY KEY, branch int, balance int, visits int, note char(60))
    WITH (fillfactor = 85);
INSERT INTO accounts SELECT i, i / 1000, 0, 0, '' FROM generate_series(1, 20000) i;
CREATE INDEX ON accounts (branch, id);
CREATE INDEX ON accounts (balance);
CREATE TABLE stock (LIKE accounts INCLUDING ALL) WITH (fillfactor = 85);
INSERT INTO stock TABLE accounts;

CREATE TABLE documents (id int PRIMARY KEY, tags int[], body text)
    WITH (autovacuum_freeze_max_age = 100000);
ALTER TABLE documents ALTER body SET STORAGE external;
CREATE INDEX ON documents USING gin (tags);
INSERT INTO documents
SELECT i, ARRAY[i % 10, 100 + i % 500], CASE WHEN i % 20 = 0 THEN repeat('x', 8000) END
FROM generate_series(1, 6000) i;

CREATE TABLE readings (day int, sensor int, value int) PARTITION BY RANGE (day);
CREATE INDEX ON readings (sensor);

CREATE PROCEDURE work() LANGUAGE plpgsql AS $$
DECLARE
    this_day int := today();
    salt int := (SELECT seed * 1000 + day FROM calendar);
    -- For each table: some days are quiet, and some are three times as busy.
    load int[] := ARRAY(SELECT ('{0,1,1,1,1,1,1,3}'::int[])[1 + dice(salt, -n, 8)] FROM generate_series(1, 9) n);
    chosen int;
BEGIN
    INSERT INTO jobs (state, payload) SELECT 'ready', '' FROM generate_series(1, 2000 * load[1]);
    COMMIT;
    UPDATE jobs SET state = 'done'
    WHERE id = ANY (ARRAY(SELECT id FROM jobs WHERE state = 'ready' ORDER BY id LIMIT 2000 * load[1]));
    COMMIT;

    UPDATE schedule SET due = due + 5000 + dice(salt, id, 30000)
    WHERE id = ANY (ARRAY(SELECT id FROM schedule ORDER BY due, id LIMIT 1000 * load[2]));
    COMMIT;

    INSERT INTO events (day, payload) SELECT this_day, '' FROM generate_series(1, 3000 * load[3]);
    DELETE FROM events WHERE day < this_day - 4 AND load[3] > 0;
    COMMIT;

    INSERT INTO staging SELECT i, '' FROM generate_series(1, 4000 * load[9]) i;
    DELETE FROM staging WHERE id > 0;
    COMMIT;

    INSERT INTO log (day, line) SELECT this_day, '' FROM generate_series(1, 3000 * load[4]);
    COMMIT;

    FOR n IN 1..3000 * load[5] LOOP
        chosen := 1 + dice(salt, n, 20000);
        UPDATE accounts SET visits = visits + 1, balance = balance + (n % 3 = 0)::int * dice(salt, -n, 999)
        WHERE id = chosen;
        IF n % 3 = 0 THEN
            UPDATE stock SET balance = balance + 1 + dice(salt, -n, 999) WHERE id = chosen;
        END IF;
        IF n % 50 = 0 THEN
            COMMIT;
        END IF;
    END LOOP;

    UPDATE documents SET tags = ARRAY[id % 10, 100 + dice(salt, id, 500)], body = reverse(body)
    WHERE dice(salt, id, 10) < load[6];
    COMMIT;

    IF this_day % 4 = 1 THEN
        EXECUTE format('CREATE TABLE readings_%s PARTITION OF readings FOR VALUES FROM (%1$s) TO (%s)',
            this_day, this_day + 4);
        EXECUTE format('DROP TABLE IF EXISTS %I', 'readings_' || this_day - 16);
    END IF;
    INSERT INTO readings SELECT this_day, this_day * 50 + n % 200, n FROM generate_series(1, 2000 * load[7]) n;
    UPDATE readings SET value = -value WHERE day = this_day - 1 AND value % 10 < load[8];
    COMMIT;

    CALL oracle.burn_xids(12000);
END $$;

CREATE VIEW queries (query) AS
SELECT format(query, today(), (SELECT last_value - 700 FROM log_id_seq), (SELECT last_value FROM events_id_seq))
FROM unnest(ARRAY[
    $$SELECT * FROM jobs WHERE state = 'ready' ORDER BY id LIMIT 1$$,
    $$SELECT * FROM jobs WHERE state = 'done'$$,
    'SELECT * FROM schedule ORDER BY due LIMIT 1',
    'SELECT * FROM events ORDER BY id LIMIT 1',
    'SELECT * FROM events WHERE day = %1$s',
    'SELECT count(*) FROM events WHERE int4range(id, id + 1) @> %3$s',
    'TABLE events',
    'TABLE staging',
    'SELECT count(*) FROM log WHERE id = %2$s',
    'SELECT * FROM log WHERE day = %1$s',
    'SELECT * FROM accounts WHERE id = 7000 + %1$s',
    'SELECT * FROM accounts WHERE visits > 0',
    'SELECT id FROM stock WHERE id < 2000',
    'SELECT id FROM documents WHERE tags @> ARRAY[100 + %1$s]',
    'SELECT sum(length(body)) FROM documents',
    'SELECT * FROM readings WHERE day = %1$s',
    'SELECT sensor FROM readings GROUP BY sensor'
]) query;

-- A TOAST table and its index go by their table's name.
CREATE VIEW sizes (name, pages) AS
SELECT concat_ws(' ', owner.relname, CASE WHEN heap <> owner.oid THEN 'toast' END,
                 CASE WHEN part <> heap THEN 'index ' || CASE WHEN heap = owner.oid THEN part::regclass::text END END,
                 CASE WHEN part <> heap AND heap <> owner.oid THEN 'index' END),
       oracle.pages(part)
FROM pg_class owner, unnest(ARRAY[owner.oid, nullif(reltoastrelid, 0)]) heap,
     unnest(heap || ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = heap)) part
WHERE relnamespace = 'public'::regnamespace AND relkind = 'r' AND heap IS NOT NULL;

CREATE VIEW overdue (name) AS
SELECT heap.oid::regclass FROM pg_class owner
JOIN pg_class heap ON heap.oid IN (owner.oid, owner.reltoastrelid), pg_options_to_table(owner.reloptions)
WHERE option_name = 'autovacuum_freeze_max_age' AND age(heap.relfrozenxid) > option_value::int;

CREATE VIEW autovacuum_is_idle AS
SELECT NOT EXISTS (SELECT FROM pg_stat_progress_vacuum) AND NOT EXISTS (SELECT FROM pg_stat_progress_analyze)
    AND NOT EXISTS (SELECT FROM pg_stat_all_tables JOIN pg_class ON oid = relid
                    WHERE relid > 16383 AND relkind IN ('r', 't') AND n_dead_tup > 51 + 0.2 * greatest(reltuples, 0));
