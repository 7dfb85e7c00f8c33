CREATE TYPE vacuum_ext.relation_bloat AS (
    relation regclass,
    kind text,
    parent regclass,
    bytes bigint,
    needed_bytes bigint,
    wasted_bytes bigint,
    wasted_percent double precision,
    remedy text,
    wal_bytes bigint
);
COMMENT ON TYPE vacuum_ext.relation_bloat IS 'How much larger than necessary a heap or an index is.';

CREATE FUNCTION vacuum_ext.bloat(
    rel regclass DEFAULT NULL,
    sample_pages integer DEFAULT 3000,
    seed bigint DEFAULT NULL
) RETURNS SETOF vacuum_ext.relation_bloat
LANGUAGE c VOLATILE PARALLEL RESTRICTED
AS 'MODULE_PATHNAME', 'vacuum_ext_bloat';
COMMENT ON FUNCTION vacuum_ext.bloat IS
    'Estimates the waste in a table and its indexes, or in the whole database, with a remedy.';

CREATE PROCEDURE vacuum_ext.shrink(
    rel regclass,
    reindex boolean DEFAULT true,
    workers integer DEFAULT NULL,
    "verbose" boolean DEFAULT false,
    time_budget interval DEFAULT NULL,
    yield_to_locks boolean DEFAULT true,
    cost_delay_ms double precision DEFAULT NULL,
    cost_limit integer DEFAULT NULL,
    cost_mode text DEFAULT 'shared',
    max_wal_rate text DEFAULT NULL,
    max_standby_lag text DEFAULT NULL,
    keep_order boolean DEFAULT true,
    lock_timeout interval DEFAULT '1s'
) LANGUAGE c
AS 'MODULE_PATHNAME', 'vacuum_ext_shrink';
COMMENT ON PROCEDURE vacuum_ext.shrink IS
    'Gives a table''s free space back, online and in place, by moving rows away from its end.';
