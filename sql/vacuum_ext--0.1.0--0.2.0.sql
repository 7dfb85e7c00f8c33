-- Objects that users may have views or grants on are changed in place, and never dropped.

-- This changes nothing. It locks the view before its table, as a reader does.
ALTER VIEW vacuum_ext.history SET (security_barrier = true);
LOCK vacuum_ext.saved_state, vacuum_ext.saved_history;

-- CASCADE reaches a user's table that is OF this type.
ALTER TYPE vacuum_ext.report
    ADD ATTRIBUTE lp_dead_freed bigint CASCADE, ADD ATTRIBUTE index_pages_read bigint CASCADE;

-- The rows move to materialized views, which at first select from the old tables. A resume position
-- is carried over only if its row was written here, and did not come by logical replication.
CREATE FUNCTION vacuum_ext.rows_of(name text) RETURNS SETOF record
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF name = 'history_rows' THEN
        RETURN QUERY SELECT *, NULL::bigint, NULL::bigint FROM vacuum_ext.saved_history;
    ELSE
        RETURN QUERY SELECT relid, number, run_id,
            CASE WHEN state ->> 'written_by' = xmin::text THEN state ELSE state || '{"pass": null}' END
        FROM vacuum_ext.saved_state;
    END IF;
END $$;

CREATE MATERIALIZED VIEW vacuum_ext.state_rows USING heap WITH (vacuum_truncate = false) AS
SELECT * FROM vacuum_ext.rows_of('state_rows') AS kept (
    relid oid,
    number bigint,
    run_id bigint,
    state jsonb
) WITH NO DATA;
CREATE UNIQUE INDEX state_rows_key ON vacuum_ext.state_rows (relid, number, run_id);
REFRESH MATERIALIZED VIEW vacuum_ext.state_rows;
COMMENT ON MATERIALIZED VIEW vacuum_ext.state_rows IS
    'Private: what the last run on each heap left for the next.';

CREATE MATERIALIZED VIEW vacuum_ext.history_rows USING heap WITH (vacuum_truncate = false) AS
SELECT * FROM vacuum_ext.rows_of('history_rows') AS kept (
    relid oid,
    number bigint,
    run_id bigint,
    right_on oid,
    started_at timestamptz,
    relation text,
    outcome text,
    strategy text,
    workers bigint,
    pages_scanned bigint,
    tuples_removed bigint,
    elapsed_ms bigint,
    parent text,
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
    indexes_vacuumed text[],
    relfrozenxid_advanced boolean,
    buffer_hits bigint,
    buffer_reads bigint,
    buffer_dirtied bigint,
    wal_bytes bigint,
    delay_ms bigint,
    reason text,
    details jsonb,
    error text,
    lp_dead_freed bigint,
    index_pages_read bigint
) WITH NO DATA;
CREATE UNIQUE INDEX history_rows_key ON vacuum_ext.history_rows (relid, number, run_id);
REFRESH MATERIALIZED VIEW vacuum_ext.history_rows;
COMMENT ON MATERIALIZED VIEW vacuum_ext.history_rows IS 'Private: the rows behind vacuum_ext.history.';

CREATE OR REPLACE FUNCTION vacuum_ext.rows_of(name text) RETURNS SETOF record
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY EXECUTE format('TABLE vacuum_ext.%I', name);
END $$;
COMMENT ON FUNCTION vacuum_ext.rows_of IS
    'Private: lets a materialized view select from itself, so that REFRESH loses nothing.';

CREATE OR REPLACE VIEW vacuum_ext.history WITH (security_barrier) AS
SELECT h.run_id, h.started_at, h.relation, h.outcome, h.strategy, h.workers, h.pages_scanned,
    h.tuples_removed, h.elapsed_ms, h.parent, h.next_block, h.pages, h.pages_skipped_visible,
    h.pages_skipped_frozen, h.pages_truncated, h.tuples_frozen, h.tuples_live,
    h.tuples_recently_dead, h.lp_dead_left, h.index_rounds, h.indexes_vacuumed,
    h.relfrozenxid_advanced, h.buffer_hits, h.buffer_reads, h.buffer_dirtied, h.wal_bytes,
    h.delay_ms, h.reason, h.details,
    -- An error can quote a row, as when ANALYZE fails on an expression.
    CASE WHEN pg_catalog.pg_has_role(c.relowner, 'USAGE')
        OR pg_catalog.current_setting('is_superuser')::boolean THEN h.error END AS error,
    h.relid, h.lp_dead_freed, h.index_pages_read
FROM vacuum_ext.history_rows h
LEFT JOIN pg_catalog.pg_class c ON c.oid OPERATOR(pg_catalog.=) h.right_on
WHERE pg_catalog.pg_has_role('pg_stat_scan_tables', 'USAGE')
    OR (pg_catalog.pg_has_role('pg_database_owner', 'USAGE') AND c.relisshared IS NOT TRUE)
    OR CASE WHEN pg_catalog.current_setting('server_version_num')::integer OPERATOR(pg_catalog.<) 170000
        THEN pg_catalog.pg_has_role(c.relowner, 'USAGE')
        ELSE pg_catalog.has_table_privilege(c.oid, 'MAINTAIN') END;

-- Unlogged first, or a publication FOR ALL TABLES would send the TRUNCATE to its subscribers.
ALTER TABLE vacuum_ext.saved_state DROP CONSTRAINT superuser_only, RESET (vacuum_truncate), SET UNLOGGED;
ALTER TABLE vacuum_ext.saved_history DROP CONSTRAINT superuser_only, RESET (vacuum_truncate), SET UNLOGGED;
TRUNCATE vacuum_ext.saved_state, vacuum_ext.saved_history;
DO $$
DECLARE
    old record;
BEGIN
    FOR old IN
        SELECT attrelid::pg_catalog.regclass AS relation, attname FROM pg_catalog.pg_attribute
        WHERE attrelid OPERATOR(pg_catalog.=) ANY (
                '{vacuum_ext.saved_state, vacuum_ext.saved_history}'::pg_catalog.regclass[])
            AND attnum OPERATOR(pg_catalog.>) 0 AND NOT attisdropped
    LOOP
        EXECUTE pg_catalog.format('ALTER TABLE %s DROP COLUMN %I', old.relation, old.attname);
    END LOOP;
END $$;

CREATE FUNCTION vacuum_ext.empty_rows() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('REFRESH MATERIALIZED VIEW vacuum_ext.%I WITH NO DATA', TG_ARGV[0]);
    EXECUTE format('REFRESH MATERIALIZED VIEW vacuum_ext.%I', TG_ARGV[0]);
    RETURN NULL;
END $$;
COMMENT ON FUNCTION vacuum_ext.empty_rows IS 'Private: empties a materialized view of the extension.';

CREATE TRIGGER empty_rows AFTER DELETE OR TRUNCATE ON vacuum_ext.saved_state
EXECUTE FUNCTION vacuum_ext.empty_rows('state_rows');
COMMENT ON TABLE vacuum_ext.saved_state IS
    'TRUNCATE or DELETE on this table forgets what earlier runs left for the next, which is safe.';

CREATE TRIGGER empty_rows AFTER DELETE OR TRUNCATE ON vacuum_ext.saved_history
EXECUTE FUNCTION vacuum_ext.empty_rows('history_rows');
COMMENT ON TABLE vacuum_ext.saved_history IS 'TRUNCATE or DELETE on this table empties vacuum_ext.history.';

-- ALTER DEFAULT PRIVILEGES must not open what is private.
DO $$
DECLARE
    granted record;
BEGIN
    FOR granted IN
        SELECT 'TABLE' AS kind, c.oid::pg_catalog.regclass::pg_catalog.text AS name, a.grantee
        FROM pg_catalog.pg_class c, pg_catalog.aclexplode(c.relacl) a
        WHERE c.oid OPERATOR(pg_catalog.=) ANY ('{vacuum_ext.state_rows, vacuum_ext.history_rows}'::pg_catalog.regclass[])
            AND a.grantee OPERATOR(pg_catalog.<>) c.relowner
        UNION
        SELECT 'FUNCTION', p.oid::pg_catalog.regprocedure::pg_catalog.text, a.grantee
        FROM pg_catalog.pg_proc p,
            pg_catalog.aclexplode(coalesce(p.proacl, pg_catalog.acldefault('f', p.proowner))) a
        WHERE p.oid OPERATOR(pg_catalog.=) ANY ('{vacuum_ext.rows_of, vacuum_ext.empty_rows}'::pg_catalog.regproc[])
            AND a.grantee OPERATOR(pg_catalog.<>) p.proowner
    LOOP
        EXECUTE pg_catalog.format('REVOKE ALL ON %s %s FROM %s', granted.kind, granted.name,
            CASE WHEN granted.grantee OPERATOR(pg_catalog.=) 0 THEN 'PUBLIC'
            ELSE granted.grantee::pg_catalog.regrole::pg_catalog.text END);
    END LOOP;
END $$;

-- The view reads as its owner, who need not be the role that updates, nor a superuser any more.
DO $$
DECLARE
    object pg_catalog.text;
BEGIN
    FOREACH object IN ARRAY ARRAY['MATERIALIZED VIEW vacuum_ext.state_rows', 'FUNCTION vacuum_ext.rows_of',
        'MATERIALIZED VIEW vacuum_ext.history_rows', 'FUNCTION vacuum_ext.empty_rows']
    LOOP
        EXECUTE pg_catalog.format('ALTER %s OWNER TO %s', object, relowner::pg_catalog.regrole)
        FROM pg_catalog.pg_class WHERE oid OPERATOR(pg_catalog.=) 'vacuum_ext.history'::pg_catalog.regclass;
    END LOOP;
END $$;

CREATE OR REPLACE VIEW vacuum_ext.progress AS
SELECT
    run.pid,
    db.datname::pg_catalog.text AS database,
    CASE WHEN db.datname OPERATOR(pg_catalog.=) pg_catalog.current_database()
        THEN run.relid::pg_catalog.regclass::pg_catalog.text
        ELSE run.relid::pg_catalog.text
    END AS relation,
    ('[0:6]={plan,scan,indexes,reap,cleanup,truncate,finish}'::pg_catalog.text[])[run.param1] AS phase,
    pg_catalog.round(done.permille OPERATOR(pg_catalog.*) 0.1, 1) AS percent,
    pg_catalog.rpad(pg_catalog.repeat('#', done.permille::integer OPERATOR(pg_catalog./) 50), 20, '.') AS bar,
    CASE WHEN is_ours THEN run.param18 END AS workers,
    CASE WHEN is_ours AND run.param20 OPERATOR(pg_catalog.>=) 0 THEN
        pg_catalog.make_interval(secs => pg_catalog.ceil(run.param20 OPERATOR(pg_catalog.*) 0.001))
    END AS eta,
    CASE WHEN is_ours THEN 'vacuum_ext' WHEN NOT is_ours THEN 'core' END AS engine,
    CASE WHEN is_ours AND run.param16 OPERATOR(pg_catalog.<>) 0 THEN
        CASE WHEN db.datname OPERATOR(pg_catalog.=) pg_catalog.current_database()
            THEN run.param16::pg_catalog.oid::pg_catalog.regclass::pg_catalog.text
            ELSE run.param16::pg_catalog.text
        END
    END AS index,
    CASE WHEN is_ours AND run.param13 OPERATOR(pg_catalog.<>) 0 THEN run.param13 END AS run_id,
    CASE WHEN is_ours AND run.param14 OPERATOR(pg_catalog.<>) 0
        THEN pg_catalog.to_timestamp(
            (run.param14::double precision OPERATOR(pg_catalog./) 1000000) OPERATOR(pg_catalog.+) 946684800)
        WHEN NOT is_ours THEN activity.xact_start
    END AS started_at,
    CASE WHEN activity.wait_event_type OPERATOR(pg_catalog.=) 'Lock' THEN pg_catalog.concat(
            'a lock behind process ', pg_catalog.array_to_string(pg_catalog.pg_blocking_pids(run.pid), ', '))
        WHEN is_ours AND run.param15 OPERATOR(pg_catalog.>) 0
            THEN pg_catalog.concat('standby ', run.param15, ' (max_standby_lag)')
        WHEN is_ours AND run.param15 OPERATOR(pg_catalog.<) 0 THEN 'the throttle (max_wal_rate)'
        WHEN activity.wait_event_type OPERATOR(pg_catalog.=) 'BufferPin' THEN 'a pin'
        WHEN activity.wait_event OPERATOR(pg_catalog.=) 'VacuumDelay' THEN 'the throttle'
        WHEN activity.wait_event OPERATOR(pg_catalog.=) 'VacuumTruncate' THEN 'the lock to truncate'
    END AS waiting_for
FROM pg_catalog.pg_stat_get_progress_info('VACUUM') AS run
LEFT JOIN pg_catalog.pg_database AS db ON db.oid OPERATOR(pg_catalog.=) run.datid
LEFT JOIN pg_catalog.pg_stat_activity AS activity ON activity.pid OPERATOR(pg_catalog.=) run.pid
CROSS JOIN LATERAL (SELECT run.param17 OPERATOR(pg_catalog.=) x'766163657874'::bigint) AS mark (is_ours)
CROSS JOIN LATERAL (SELECT CASE
    WHEN run.param1 OPERATOR(pg_catalog.>=) 5 THEN 1000
    WHEN is_ours THEN run.param19
    -- Of its own vacuums, the server tells only how far the scan has come.
    WHEN run.param1 OPERATOR(pg_catalog.=) 1 AND run.param2 OPERATOR(pg_catalog.>) 0
        THEN (run.param3 OPERATOR(pg_catalog.*) 1000) OPERATOR(pg_catalog./) run.param2
END) AS done (permille);

ALTER TYPE vacuum_ext.advice ADD ATTRIBUTE bytes bigint CASCADE, ADD ATTRIBUTE removable_bytes bigint CASCADE,
    ADD ATTRIBUTE removable_percent double precision CASCADE;
COMMENT ON FUNCTION vacuum_ext.advise IS
    'Explains every heap of this database that the caller may inspect, most urgent first.';

-- Four routines gain arguments, which makes them new ones. Views follow the old functions.
ALTER FUNCTION vacuum_ext.vacuum RENAME TO vacuum_0_1_0;
ALTER FUNCTION vacuum_ext.explain RENAME TO explain_0_1_0;
ALTER PROCEDURE vacuum_ext.run RENAME TO run_0_1_0;
ALTER PROCEDURE vacuum_ext.maintain RENAME TO maintain_0_1_0;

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
    max_standby_lag text DEFAULT NULL
) LANGUAGE c
AS 'MODULE_PATHNAME', 'vacuum_ext_run';
COMMENT ON PROCEDURE vacuum_ext.run IS
    'Vacuums a table in parallel, in a transaction for each heap that holds back no other cleanup.';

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
    fail_on text DEFAULT 'error'
) LANGUAGE c
AS 'MODULE_PATHNAME', 'vacuum_ext_maintain';
COMMENT ON PROCEDURE vacuum_ext.maintain IS
    'Vacuums and analyzes the tables that are due, most urgent first, going on where it last stopped.';

CREATE OR REPLACE FUNCTION vacuum_ext.vacuum_0_1_0(
    rel regclass, workers integer DEFAULT NULL, strategy text DEFAULT 'auto',
    "freeze" boolean DEFAULT false, disable_page_skipping boolean DEFAULT false,
    skip_locked boolean DEFAULT false, "verbose" boolean DEFAULT false,
    and_analyze boolean DEFAULT false, truncate boolean DEFAULT NULL,
    process_toast boolean DEFAULT true, maintenance_work_mem text DEFAULT NULL,
    buffer_usage_limit text DEFAULT NULL, first_block bigint DEFAULT 0,
    last_block bigint DEFAULT NULL, time_budget interval DEFAULT NULL,
    yield_to_locks boolean DEFAULT false, cost_delay_ms double precision DEFAULT NULL,
    cost_limit integer DEFAULT NULL, cost_mode text DEFAULT 'shared',
    hint_bits text DEFAULT 'when_dirty'
) RETURNS SETOF vacuum_ext.report
LANGUAGE sql VOLATILE PARALLEL UNSAFE ROWS 2
AS 'SELECT * FROM vacuum_ext.vacuum($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20)';
COMMENT ON FUNCTION vacuum_ext.vacuum_0_1_0 IS
    'What a view over vacuum_ext.vacuum calls if it was created under version 0.1.0.';

CREATE OR REPLACE FUNCTION vacuum_ext.explain_0_1_0(
    rel regclass, workers integer DEFAULT NULL, strategy text DEFAULT 'auto',
    "freeze" boolean DEFAULT false, disable_page_skipping boolean DEFAULT false,
    skip_locked boolean DEFAULT false, "verbose" boolean DEFAULT false,
    and_analyze boolean DEFAULT false, truncate boolean DEFAULT NULL,
    process_toast boolean DEFAULT true, maintenance_work_mem text DEFAULT NULL,
    buffer_usage_limit text DEFAULT NULL, first_block bigint DEFAULT 0,
    last_block bigint DEFAULT NULL, time_budget interval DEFAULT NULL,
    yield_to_locks boolean DEFAULT false, cost_delay_ms double precision DEFAULT NULL,
    cost_limit integer DEFAULT NULL, cost_mode text DEFAULT 'shared',
    hint_bits text DEFAULT 'when_dirty', sample_pages integer DEFAULT 3000, seed bigint DEFAULT NULL
) RETURNS SETOF vacuum_ext.explanation
LANGUAGE sql VOLATILE PARALLEL UNSAFE ROWS 2
AS 'SELECT * FROM vacuum_ext.explain($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21, $22)';
COMMENT ON FUNCTION vacuum_ext.explain_0_1_0 IS
    'What a view over vacuum_ext.explain calls if it was created under version 0.1.0.';

-- Each new routine gets the owner and the rights of the old one. The server takes rights that a
-- script gives for the extension's own, and leaves them out of dumps, so that record is removed.
DO $$
DECLARE
    pair record;
    granted record;
BEGIN
    FOR pair IN
        SELECT fresh.oid, fresh.oid::pg_catalog.regprocedure AS name, old.proowner, old.proacl,
            fresh.proacl IS NULL AND old.proacl IS NULL AS has_defaults
        FROM pg_catalog.unnest('{vacuum, explain, run, maintain}'::pg_catalog.text[]) AS routine
        JOIN pg_catalog.pg_proc fresh
            ON fresh.oid OPERATOR(pg_catalog.=) pg_catalog.format('vacuum_ext.%s', routine)::pg_catalog.regproc
        JOIN pg_catalog.pg_proc old
            ON old.oid OPERATOR(pg_catalog.=) pg_catalog.format('vacuum_ext.%s_0_1_0', routine)::pg_catalog.regproc
    LOOP
        EXECUTE pg_catalog.format('ALTER ROUTINE %s OWNER TO %s', pair.name, pair.proowner::pg_catalog.regrole);
        CONTINUE WHEN pair.has_defaults;
        FOR granted IN
            SELECT 'REVOKE ALL ON ROUTINE %s FROM %s' AS command, a.grantee, 1 AS step
            FROM pg_catalog.pg_proc p,
                pg_catalog.aclexplode(coalesce(p.proacl, pg_catalog.acldefault('f', p.proowner))) a
            WHERE p.oid OPERATOR(pg_catalog.=) pair.oid
            UNION ALL
            SELECT pg_catalog.concat('GRANT EXECUTE ON ROUTINE %s TO %s',
                CASE WHEN a.is_grantable THEN ' WITH GRANT OPTION' END), a.grantee, 2
            FROM pg_catalog.aclexplode(coalesce(pair.proacl, pg_catalog.acldefault('f', pair.proowner))) a
            ORDER BY step
        LOOP
            EXECUTE pg_catalog.format(granted.command, pair.name,
                CASE WHEN granted.grantee OPERATOR(pg_catalog.=) 0 THEN 'PUBLIC'
                ELSE granted.grantee::pg_catalog.regrole::pg_catalog.text END);
        END LOOP;
        -- Those grants are all the owner's. A REVOKE with CASCADE must know who gave each.
        UPDATE pg_catalog.pg_proc SET proacl = pair.proacl
        WHERE oid OPERATOR(pg_catalog.=) pair.oid AND pair.proacl IS NOT NULL;
        DELETE FROM pg_catalog.pg_init_privs
        WHERE objoid OPERATOR(pg_catalog.=) pair.oid
            AND classoid OPERATOR(pg_catalog.=) 'pg_catalog.pg_proc'::pg_catalog.regclass;
        DELETE FROM pg_catalog.pg_shdepend
        WHERE objid OPERATOR(pg_catalog.=) pair.oid AND deptype OPERATOR(pg_catalog.=) 'i'
            AND classid OPERATOR(pg_catalog.=) 'pg_catalog.pg_proc'::pg_catalog.regclass
            AND dbid OPERATOR(pg_catalog.=) (
                SELECT oid FROM pg_catalog.pg_database
                WHERE datname OPERATOR(pg_catalog.=) pg_catalog.current_database());
    END LOOP;
END $$;
DROP PROCEDURE vacuum_ext.run_0_1_0, vacuum_ext.maintain_0_1_0;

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
    databases jsonb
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
    j.databases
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
COMMENT ON VIEW vacuum_ext.job_history IS 'The last 100 calls of maintain by each role, and how each ended.';
GRANT SELECT ON vacuum_ext.job_history TO PUBLIC;

CREATE TYPE vacuum_ext.finding AS (
    severity text,
    check_name text,
    database text,
    subject text,
    value double precision,
    threshold double precision,
    problem text,
    remedy text
);
COMMENT ON TYPE vacuum_ext.finding IS 'The result of one check on one subject.';

CREATE FUNCTION vacuum_ext.health() RETURNS SETOF vacuum_ext.finding
LANGUAGE c VOLATILE PARALLEL RESTRICTED ROWS 10
AS 'MODULE_PATHNAME', 'vacuum_ext_health';
COMMENT ON FUNCTION vacuum_ext.health IS
    'Checks the ages of all databases, the horizon and the last job, worst first, for a monitoring role.';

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

-- As above, the view reads as its owner.
DO $$
BEGIN
    EXECUTE pg_catalog.format('ALTER MATERIALIZED VIEW vacuum_ext.job_rows OWNER TO %1$s; '
        'ALTER VIEW vacuum_ext.job_history OWNER TO %1$s', relowner::pg_catalog.regrole)
    FROM pg_catalog.pg_class WHERE oid OPERATOR(pg_catalog.=) 'vacuum_ext.history'::pg_catalog.regclass;
END $$;

CREATE TYPE vacuum_ext.relation_bloat AS (
    relation regclass,
    kind text,
    parent regclass,
    bytes bigint,
    needed_bytes bigint,
    wasted_bytes bigint,
    wasted_percent double precision,
    remedy text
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
    max_standby_lag text DEFAULT NULL
) LANGUAGE c
AS 'MODULE_PATHNAME', 'vacuum_ext_shrink';
COMMENT ON PROCEDURE vacuum_ext.shrink IS
    'Gives a table''s free space back, online and in place, by moving rows away from its end.';
