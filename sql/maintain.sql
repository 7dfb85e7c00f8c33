CREATE PROCEDURE vacuum_ext.maintain(
    time_budget interval DEFAULT NULL,
    tables text[] DEFAULT '{*}',
    exclude text[] DEFAULT '{}',
    lock_timeout interval DEFAULT '5s',
    workers integer DEFAULT NULL,
    strategy text DEFAULT 'auto',
    "freeze" boolean DEFAULT false,
    disable_page_skipping boolean DEFAULT false,
    "verbose" boolean DEFAULT false,
    and_analyze boolean DEFAULT NULL,
    truncate boolean DEFAULT NULL,
    process_toast boolean DEFAULT true,
    maintenance_work_mem text DEFAULT NULL,
    buffer_usage_limit text DEFAULT NULL,
    yield_to_locks boolean DEFAULT true,
    cost_delay_ms double precision DEFAULT NULL,
    cost_limit integer DEFAULT NULL,
    cost_mode text DEFAULT 'shared',
    hint_bits text DEFAULT 'when_dirty',
    max_wal_rate text DEFAULT NULL,
    max_standby_lag text DEFAULT NULL
) LANGUAGE c
AS 'MODULE_PATHNAME', 'vacuum_ext_maintain';
COMMENT ON PROCEDURE vacuum_ext.maintain IS
    'Vacuums and analyzes the tables that are due, most urgent first, going on where it last stopped.';
