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
    max_standby_lag text DEFAULT NULL,
    databases text[] DEFAULT NULL,
    jobs integer DEFAULT 1,
    fail_on text DEFAULT 'error',
    replace_autovacuum boolean DEFAULT false,
    reindex boolean DEFAULT false,
    name text DEFAULT NULL,
    every interval DEFAULT NULL
) LANGUAGE c
AS 'MODULE_PATHNAME', 'vacuum_ext_maintain';
COMMENT ON PROCEDURE vacuum_ext.maintain IS
    'Vacuums and analyzes the tables that are due, most urgent first, going on where it last stopped.';

CREATE TYPE vacuum_ext.forecast AS (
    database text,
    relation text,
    action text,
    removable_bytes bigint,
    pages_to_read bigint,
    wal_bytes bigint,
    duration interval,
    blocked_by text,
    reason text
);
COMMENT ON TYPE vacuum_ext.forecast IS 'What a job would do to one table, and what that would cost.';

CREATE FUNCTION vacuum_ext.preview(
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
    max_standby_lag text DEFAULT NULL,
    databases text[] DEFAULT NULL,
    jobs integer DEFAULT 1,
    fail_on text DEFAULT 'error',
    replace_autovacuum boolean DEFAULT false,
    reindex boolean DEFAULT false,
    name text DEFAULT NULL,
    every interval DEFAULT NULL
) RETURNS SETOF vacuum_ext.forecast
LANGUAGE c VOLATILE PARALLEL UNSAFE
AS 'MODULE_PATHNAME', 'vacuum_ext_preview';
COMMENT ON FUNCTION vacuum_ext.preview IS
    'Says what maintain would do with the same arguments, in its order, and changes nothing.';

-- A worker connects without asking pg_hba.conf, so this right is nobody's until it is granted.
CREATE FUNCTION vacuum_ext.databases(databases text[] DEFAULT '{*}') RETURNS SETOF text
LANGUAGE c VOLATILE PARALLEL UNSAFE ROWS 10
AS 'MODULE_PATHNAME', 'vacuum_ext_databases';
COMMENT ON FUNCTION vacuum_ext.databases IS
    'The databases that maintain would visit. EXECUTE on this is the right to its argument databases.';

-- Written as the rows of history are, and kept by role, so that none can push out another's.
CREATE MATERIALIZED VIEW vacuum_ext.job_rows USING heap WITH (vacuum_truncate = false) AS
SELECT * FROM vacuum_ext.rows_of('job_rows') AS kept (
    role_oid oid,
    number bigint,
    run_id bigint,
    started_at timestamptz,
    finished_at timestamptz,
    role text,
    outcome text,
    tables_due bigint,
    tables_done bigint,
    tables_left bigint,
    wal_bytes bigint,
    reason text,
    databases jsonb,
    name text,
    pages_read bigint,
    pages_dirtied bigint,
    delay_ms bigint,
    analyzed bigint,
    every interval,
    patterns jsonb,
    command text
) WITH NO DATA;
CREATE UNIQUE INDEX job_rows_key ON vacuum_ext.job_rows (role_oid, number, run_id);
REFRESH MATERIALIZED VIEW vacuum_ext.job_rows;
COMMENT ON MATERIALIZED VIEW vacuum_ext.job_rows IS 'Private: the rows behind vacuum_ext.job_history.';

-- A job holds a lock from before its first row until its last has replaced that. So a first row
-- without the lock is of a job that was killed, or of one that has ended since our snapshot. The
-- row's xmax tells which, if it is read after the locks.
CREATE VIEW vacuum_ext.job_history WITH (security_barrier) AS
SELECT j.run_id, j.started_at, j.finished_at, j.role,
    CASE WHEN fate.is_killed THEN 'killed' ELSE j.outcome END AS outcome,
    j.tables_due, j.tables_done, j.tables_left, j.wal_bytes,
    CASE WHEN fate.is_killed THEN 'Its process was terminated, or the server went down.'
        ELSE j.reason END AS reason,
    j.databases, j.name, j.pages_read, j.pages_dirtied, j.delay_ms, j.analyzed,
    j.every, j.patterns, j.command
FROM vacuum_ext.job_rows j
CROSS JOIN LATERAL (SELECT CASE
    WHEN j.finished_at IS NOT NULL OR pg_catalog.pg_is_in_recovery() THEN false
    WHEN EXISTS (
        SELECT FROM pg_catalog.pg_locks l
        JOIN pg_catalog.pg_database d ON d.oid OPERATOR(pg_catalog.=) l.database
        WHERE d.datname OPERATOR(pg_catalog.=) pg_catalog.current_database()
            AND l.locktype OPERATOR(pg_catalog.=) 'object' AND l.objsubid OPERATOR(pg_catalog.=) 2
            AND l.classid OPERATOR(pg_catalog.=) 'pg_catalog.pg_extension'::pg_catalog.regclass::pg_catalog.oid
            AND l.objid::bigint OPERATOR(pg_catalog.=) (j.run_id OPERATOR(pg_catalog.%) 4294967296)) THEN false
    ELSE (SELECT pg_catalog.age(again.xmax) OPERATOR(pg_catalog.>)
            pg_catalog.age(pg_catalog.pg_snapshot_xmin(pg_catalog.pg_current_snapshot())::pg_catalog.xid)
        FROM vacuum_ext.job_rows again WHERE again.ctid OPERATOR(pg_catalog.=) j.ctid)
END AS is_killed) AS fate
WHERE pg_catalog.pg_has_role(j.role_oid, 'USAGE')
    OR pg_catalog.pg_has_role('pg_stat_scan_tables', 'USAGE')
    OR pg_catalog.pg_has_role('pg_read_all_stats', 'USAGE');
COMMENT ON VIEW vacuum_ext.job_history IS
    'The last 100 calls of maintain by each role, and the last 100 hours of the launcher.';
GRANT SELECT ON vacuum_ext.job_history TO PUBLIC;

CREATE TYPE vacuum_ext.finding AS (
    severity text,
    check_name text,
    database text,
    subject text,
    value double precision,
    threshold double precision,
    problem text,
    remedy text,
    time_left interval
);
COMMENT ON TYPE vacuum_ext.finding IS 'The result of one check on one subject.';

CREATE FUNCTION vacuum_ext.health() RETURNS SETOF vacuum_ext.finding
LANGUAGE c VOLATILE ROWS 10
AS 'MODULE_PATHNAME', 'vacuum_ext_health';
COMMENT ON FUNCTION vacuum_ext.health IS
    'Checks ages, the horizon, backlogs, the launcher and each job in the whole cluster, worst first.';

-- ALTER DEFAULT PRIVILEGES must not open these two.
DO $$
DECLARE
    granted record;
BEGIN
    FOR granted IN
        SELECT 'TABLE vacuum_ext.job_rows' AS object, a.grantee
        FROM pg_catalog.pg_class c, pg_catalog.aclexplode(c.relacl) a
        WHERE c.oid OPERATOR(pg_catalog.=) 'vacuum_ext.job_rows'::pg_catalog.regclass
            AND a.grantee OPERATOR(pg_catalog.<>) c.relowner
        UNION
        SELECT 'FUNCTION vacuum_ext.databases', a.grantee
        FROM pg_catalog.pg_proc p,
            pg_catalog.aclexplode(coalesce(p.proacl, pg_catalog.acldefault('f', p.proowner))) a
        WHERE p.oid OPERATOR(pg_catalog.=) 'vacuum_ext.databases'::pg_catalog.regproc
            AND a.grantee OPERATOR(pg_catalog.<>) p.proowner
    LOOP
        EXECUTE pg_catalog.format('REVOKE ALL ON %s FROM %s', granted.object,
            CASE WHEN granted.grantee OPERATOR(pg_catalog.=) 0 THEN 'PUBLIC'
            ELSE granted.grantee::pg_catalog.regrole::pg_catalog.text END);
    END LOOP;
END $$;
