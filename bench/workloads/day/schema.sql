-- An application with five kinds of table, at `day.percent` of their size, and its tuned autovacuum.
CREATE FUNCTION scaled(rows int) RETURNS int STABLE
RETURN rows / 100 * current_setting('day.percent')::int;
CREATE FUNCTION document(seed int) RETURNS jsonb IMMUTABLE
RETURN jsonb_build_object('kind', seed % 20, 'user', abs(hashint4(seed)) % 50000,
    'ref', left(md5(seed::text), 10), 'tags', jsonb_build_array(seed % 97, seed % 1009));

CREATE TABLE queue (id bigserial PRIMARY KEY, payload text)
    WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
INSERT INTO queue (payload) SELECT repeat('x', 200) FROM generate_series(1, 500);

CREATE TABLE accounts (id uuid, customer int, balance int, note text);
INSERT INTO accounts SELECT md5(i::text)::uuid, abs(hashint4(i)) % 200000, abs(hashint4(-i)), repeat('x', 80)
FROM generate_series(1, scaled(1000000)) i;
ALTER TABLE accounts ADD PRIMARY KEY (id);
CREATE INDEX ON accounts (customer);
CREATE INDEX ON accounts (balance);

CREATE TABLE events (id bigserial, at timestamptz, body text);
INSERT INTO events (at, body) SELECT clock_timestamp(), repeat('x', 80) FROM generate_series(1, scaled(1000000));
ALTER TABLE events ADD PRIMARY KEY (id);
CREATE INDEX ON events (at);

CREATE TABLE log (id bigserial, at timestamptz, line text);
INSERT INTO log (at, line) SELECT clock_timestamp(), repeat('x', 150) FROM generate_series(1, scaled(500000));
ALTER TABLE log ADD PRIMARY KEY (id);

CREATE TABLE documents (id int PRIMARY KEY, doc jsonb);
CREATE INDEX ON documents USING gin (doc);
INSERT INTO documents SELECT i, document(i) FROM generate_series(1, scaled(100000)) i;

-- What is measured. Nobody vacuums these.
CREATE UNLOGGED TABLE claims (at timestamptz, buffers int) WITH (autovacuum_enabled = false);
CREATE UNLOGGED TABLE reports (during tstzrange) WITH (autovacuum_enabled = false);

CREATE FUNCTION claim() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    before bigint := pg_stat_get_xact_blocks_fetched('queue'::regclass)
        + pg_stat_get_xact_blocks_fetched('queue_pkey'::regclass);
    job bigint;
BEGIN
    DELETE FROM queue WHERE id = (SELECT id FROM queue ORDER BY id FOR UPDATE SKIP LOCKED LIMIT 1)
    RETURNING id INTO job;
    INSERT INTO claims SELECT now(), pg_stat_get_xact_blocks_fetched('queue'::regclass)
        + pg_stat_get_xact_blocks_fetched('queue_pkey'::regclass) - before
    WHERE job % 7 = 0;
END $$;

SELECT pg_stat_force_next_flush();
VACUUM (FREEZE, ANALYZE)
