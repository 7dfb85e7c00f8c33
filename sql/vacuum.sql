-- As a member of the extension the schema goes with it. One that exists already is refused,
-- since its owner could plant objects in it.
CREATE SCHEMA vacuum_ext;
COMMENT ON SCHEMA vacuum_ext IS 'The objects of the extension vacuum_ext.';

-- Anyone may call in. Each function checks the caller's right to the table itself.
GRANT USAGE ON SCHEMA vacuum_ext TO PUBLIC;

CREATE TYPE vacuum_ext.report AS (
    relation regclass,
    outcome text,
    strategy text,
    workers bigint,
    pages_scanned bigint,
    tuples_removed bigint,
    elapsed_ms bigint,
    parent regclass,
    next_block bigint,
    pages bigint,
    pages_skipped_visible bigint,
    pages_skipped_frozen bigint,
    pages_truncated bigint,
    tuples_frozen bigint,
    tuples_live bigint,
    tuples_recently_dead bigint,
    lp_dead_left bigint,
    index_rounds bigint,
    indexes_vacuumed regclass[],
    relfrozenxid_advanced boolean,
    buffer_hits bigint,
    buffer_reads bigint,
    buffer_dirtied bigint,
    wal_bytes bigint,
    delay_ms bigint,
    reason text,
    details jsonb,
    lp_dead_freed bigint,
    index_pages_read bigint
);
COMMENT ON TYPE vacuum_ext.report IS 'What a run did to one heap: a table, partition or TOAST table.';

CREATE FUNCTION vacuum_ext.vacuum(
    rel regclass,
    workers integer DEFAULT NULL,
    strategy text DEFAULT 'auto',
    "freeze" boolean DEFAULT false,
    disable_page_skipping boolean DEFAULT false,
    skip_locked boolean DEFAULT false,
    "verbose" boolean DEFAULT false,
    and_analyze boolean DEFAULT false,
    truncate boolean DEFAULT NULL,
    process_toast boolean DEFAULT true,
    maintenance_work_mem text DEFAULT NULL,
    buffer_usage_limit text DEFAULT NULL,
    first_block bigint DEFAULT 0,
    last_block bigint DEFAULT NULL,
    time_budget interval DEFAULT NULL,
    yield_to_locks boolean DEFAULT false,
    cost_delay_ms double precision DEFAULT NULL,
    cost_limit integer DEFAULT NULL,
    cost_mode text DEFAULT 'shared',
    hint_bits text DEFAULT 'when_dirty',
    max_wal_rate text DEFAULT NULL,
    max_standby_lag text DEFAULT NULL
) RETURNS SETOF vacuum_ext.report
LANGUAGE c VOLATILE PARALLEL UNSAFE ROWS 2
AS 'MODULE_PATHNAME', 'vacuum_ext_vacuum';
COMMENT ON FUNCTION vacuum_ext.vacuum IS
    'Vacuums a table in parallel, in the caller''s transaction, and returns a report for each heap.';

CREATE PROCEDURE vacuum_ext.run(
    rel regclass,
    workers integer DEFAULT NULL,
    strategy text DEFAULT 'auto',
    "freeze" boolean DEFAULT false,
    disable_page_skipping boolean DEFAULT false,
    skip_locked boolean DEFAULT false,
    "verbose" boolean DEFAULT false,
    and_analyze boolean DEFAULT false,
    truncate boolean DEFAULT NULL,
    process_toast boolean DEFAULT true,
    maintenance_work_mem text DEFAULT NULL,
    buffer_usage_limit text DEFAULT NULL,
    first_block bigint DEFAULT 0,
    last_block bigint DEFAULT NULL,
    time_budget interval DEFAULT NULL,
    yield_to_locks boolean DEFAULT false,
    cost_delay_ms double precision DEFAULT NULL,
    cost_limit integer DEFAULT NULL,
    cost_mode text DEFAULT 'shared',
    hint_bits text DEFAULT 'when_dirty',
    max_wal_rate text DEFAULT NULL,
    max_standby_lag text DEFAULT NULL,
    replace_autovacuum boolean DEFAULT false
) LANGUAGE c
AS 'MODULE_PATHNAME', 'vacuum_ext_run';
COMMENT ON PROCEDURE vacuum_ext.run IS
    'Vacuums a table in parallel, in a transaction for each heap that holds back no other cleanup.';
