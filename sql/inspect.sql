-- These change nothing, yet are VOLATILE: they read pages, not the statement's snapshot.

CREATE TYPE vacuum_ext.map_summary AS (
    pages bigint,
    all_visible bigint,
    all_frozen bigint,
    to_scan bigint,
    to_scan_aggressive bigint
);
COMMENT ON TYPE vacuum_ext.map_summary IS 'A table''s pages, counted by their bits in the visibility map.';

CREATE FUNCTION vacuum_ext.vm_summary(rel regclass) RETURNS SETOF vacuum_ext.map_summary
LANGUAGE c VOLATILE PARALLEL RESTRICTED ROWS 1
AS 'MODULE_PATHNAME', 'vacuum_ext_vm_summary';
COMMENT ON FUNCTION vacuum_ext.vm_summary IS
    'Counts the all-visible and all-frozen pages of a table, summed over its partitions.';

CREATE TYPE vacuum_ext.map_range AS (first_block bigint, last_block bigint, state text);
COMMENT ON TYPE vacuum_ext.map_range IS 'Consecutive blocks that are all frozen, visible or modified.';

CREATE FUNCTION vacuum_ext.vm_ranges(
    rel regclass,
    first_block bigint DEFAULT 0,
    last_block bigint DEFAULT NULL
) RETURNS SETOF vacuum_ext.map_range
LANGUAGE c VOLATILE PARALLEL RESTRICTED
AS 'MODULE_PATHNAME', 'vacuum_ext_vm_ranges';
COMMENT ON FUNCTION vacuum_ext.vm_ranges IS 'Lists the visibility map as maximal runs of blocks.';

CREATE FUNCTION vacuum_ext.vm_map(rel regclass, width integer DEFAULT 64, height integer DEFAULT 16)
RETURNS SETOF text
LANGUAGE c VOLATILE PARALLEL RESTRICTED ROWS 18
AS 'MODULE_PATHNAME', 'vacuum_ext_vm_map';
COMMENT ON FUNCTION vacuum_ext.vm_map IS 'Draws the visibility map of a table, for psql.';

CREATE TYPE vacuum_ext.map_problem AS (block bigint, problem text);
COMMENT ON TYPE vacuum_ext.map_problem IS 'A bit of the visibility map that claims more than its page holds.';

CREATE FUNCTION vacuum_ext.vm_check(rel regclass) RETURNS SETOF vacuum_ext.map_problem
LANGUAGE c VOLATILE PARALLEL RESTRICTED ROWS 1
AS 'MODULE_PATHNAME', 'vacuum_ext_vm_check';
COMMENT ON FUNCTION vacuum_ext.vm_check IS
    'Reads every page that the visibility map vouches for, and lists those about which it is wrong.';

CREATE TYPE vacuum_ext.heap_pressure AS (
    relation regclass,
    exact boolean,
    pages_sampled bigint,
    tuples_live bigint,
    tuples_removable bigint,
    tuples_recently_dead bigint,
    tuples_unhinted bigint,
    lp_dead bigint,
    lp_dead_after_prune bigint,
    lp_dead_after_prune_low bigint,
    lp_dead_after_prune_high bigint,
    pages_with_lp_dead bigint,
    max_lp_dead_per_page bigint,
    lp_dead_capacity bigint
);
COMMENT ON TYPE vacuum_ext.heap_pressure IS 'What is on the pages of one heap that are not all-visible.';

CREATE FUNCTION vacuum_ext.pressure(
    rel regclass,
    sample_pages integer DEFAULT 3000,
    seed bigint DEFAULT NULL
) RETURNS SETOF vacuum_ext.heap_pressure
LANGUAGE c VOLATILE PARALLEL RESTRICTED ROWS 2
AS 'MODULE_PATHNAME', 'vacuum_ext_pressure';
COMMENT ON FUNCTION vacuum_ext.pressure IS
    'Estimates from a sample of pages what a vacuum would remove, and hand to the indexes.';

CREATE TYPE vacuum_ext.blocker AS (
    kind text,
    identifier text,
    database text,
    xid_age bigint,
    since timestamptz,
    remedy text,
    detail text
);
COMMENT ON TYPE vacuum_ext.blocker IS 'Something that keeps vacuum from removing or freezing rows.';

CREATE FUNCTION vacuum_ext.blockers() RETURNS SETOF vacuum_ext.blocker
LANGUAGE c VOLATILE PARALLEL RESTRICTED ROWS 10
AS 'MODULE_PATHNAME', 'vacuum_ext_blockers';
COMMENT ON FUNCTION vacuum_ext.blockers IS 'Lists what holds back cleanup, oldest first, with a remedy.';

CREATE TYPE vacuum_ext.explanation AS (
    relation regclass,
    strategy text,
    reason text,
    aggressive boolean,
    workers bigint,
    pages_to_scan bigint,
    lp_dead_after_prune bigint,
    max_lp_dead_per_page bigint,
    lp_dead_capacity bigint,
    indexes_to_vacuum regclass[],
    indexes_to_skip regclass[],
    blocked_by text,
    parent regclass
);
COMMENT ON TYPE vacuum_ext.explanation IS 'What a run would do to one heap.';

CREATE FUNCTION vacuum_ext.explain(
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
    sample_pages integer DEFAULT 3000,
    seed bigint DEFAULT NULL,
    max_wal_rate text DEFAULT NULL,
    max_standby_lag text DEFAULT NULL
) RETURNS SETOF vacuum_ext.explanation
LANGUAGE c VOLATILE PARALLEL UNSAFE ROWS 2
AS 'MODULE_PATHNAME', 'vacuum_ext_explain';
COMMENT ON FUNCTION vacuum_ext.explain IS
    'Says what vacuum_ext.vacuum would do with the same arguments, and changes nothing.';

CREATE TYPE vacuum_ext.advice AS (
    relation regclass,
    strategy text,
    reason text,
    aggressive boolean,
    workers bigint,
    pages_to_scan bigint,
    lp_dead_after_prune bigint,
    max_lp_dead_per_page bigint,
    lp_dead_capacity bigint,
    indexes_to_vacuum regclass[],
    indexes_to_skip regclass[],
    blocked_by text,
    parent regclass,
    urgency double precision,
    xid_age bigint,
    mxid_age bigint,
    needs_analyze boolean,
    bytes bigint,
    removable_bytes bigint,
    removable_percent double precision
);
COMMENT ON TYPE vacuum_ext.advice IS 'What a run would do to one heap, and how urgent that is.';

CREATE FUNCTION vacuum_ext.advise(sample_pages integer DEFAULT 300, seed bigint DEFAULT NULL)
RETURNS SETOF vacuum_ext.advice
LANGUAGE c VOLATILE PARALLEL UNSAFE
AS 'MODULE_PATHNAME', 'vacuum_ext_advise';
COMMENT ON FUNCTION vacuum_ext.advise IS
    'Explains every heap of this database that the caller may inspect, most urgent first.';
