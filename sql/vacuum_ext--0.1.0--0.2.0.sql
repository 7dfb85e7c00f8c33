-- The first step from 0.1.0, which moves the store. It leaves to the next script some of what that one
-- replaces or drops anyway: the old tables, the view progress, and the routines that gain arguments.

-- This changes nothing. It locks the view before its table, as a reader does.
ALTER VIEW vacuum_ext.history SET (security_barrier = true);
LOCK vacuum_ext.saved_state, vacuum_ext.saved_history;

-- CASCADE reaches a user's table that is OF this type.
ALTER TYPE vacuum_ext.report
    ADD ATTRIBUTE lp_dead_freed bigint CASCADE, ADD ATTRIBUTE index_pages_read bigint CASCADE;

-- The rows move to materialized views, which at first select from the old tables.
CREATE FUNCTION vacuum_ext.rows_of(name text) RETURNS SETOF record
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF name = 'history_rows' THEN
        RETURN QUERY SELECT *, NULL::bigint, NULL::bigint FROM vacuum_ext.saved_history;
    ELSE
        RETURN QUERY TABLE vacuum_ext.saved_state;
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

ALTER TYPE vacuum_ext.advice ADD ATTRIBUTE bytes bigint CASCADE, ADD ATTRIBUTE removable_bytes bigint CASCADE,
    ADD ATTRIBUTE removable_percent double precision CASCADE;
COMMENT ON FUNCTION vacuum_ext.advise IS
    'Explains every heap of this database that the caller may inspect, most urgent first.';

-- A worker connects without asking pg_hba.conf, so this right is nobody's until it is granted.
DO $$
BEGIN
    CREATE FUNCTION vacuum_ext.databases(databases text[] DEFAULT '{*}') RETURNS SETOF text
    LANGUAGE c VOLATILE PARALLEL UNSAFE ROWS 10
    AS 'MODULE_PATHNAME', 'vacuum_ext_databases';
EXCEPTION WHEN undefined_function THEN
    RAISE object_not_in_prerequisite_state USING
        MESSAGE = 'this connection has loaded an older library of vacuum_ext',
        HINT = 'Run the update in a new connection. If the library is preloaded, restart the server first.';
END $$;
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

-- A view reads as its owner, who need not be the role that updates, nor a superuser any more.
-- Owners come before rights, because the server's record of initial rights names the owner.
DO $$
DECLARE
    object pg_catalog.text;
BEGIN
    FOREACH object IN ARRAY ARRAY['FUNCTION vacuum_ext.rows_of', 'MATERIALIZED VIEW vacuum_ext.state_rows',
        'MATERIALIZED VIEW vacuum_ext.history_rows', 'MATERIALIZED VIEW vacuum_ext.job_rows',
        'VIEW vacuum_ext.job_history', 'FUNCTION vacuum_ext.databases']
    LOOP
        EXECUTE pg_catalog.format('ALTER %s OWNER TO %s', object, relowner::pg_catalog.regrole)
        FROM pg_catalog.pg_class WHERE oid OPERATOR(pg_catalog.=) 'vacuum_ext.history'::pg_catalog.regclass;
    END LOOP;
END $$;
GRANT SELECT ON vacuum_ext.job_history TO PUBLIC;

-- ALTER DEFAULT PRIVILEGES must not open what is private.
DO $$
DECLARE
    granted record;
BEGIN
    FOR granted IN
        SELECT 'TABLE' AS kind, c.oid::pg_catalog.regclass::pg_catalog.text AS name, a.grantee
        FROM pg_catalog.pg_class c, pg_catalog.aclexplode(c.relacl) a
        WHERE c.oid OPERATOR(pg_catalog.=) ANY (
                '{vacuum_ext.state_rows, vacuum_ext.history_rows, vacuum_ext.job_rows}'::pg_catalog.regclass[])
            AND a.grantee OPERATOR(pg_catalog.<>) c.relowner
        UNION
        SELECT 'FUNCTION', p.oid::pg_catalog.regprocedure::pg_catalog.text, a.grantee
        FROM pg_catalog.pg_proc p,
            pg_catalog.aclexplode(coalesce(p.proacl, pg_catalog.acldefault('f', p.proowner))) a
        WHERE p.oid OPERATOR(pg_catalog.=) ANY ('{vacuum_ext.rows_of, vacuum_ext.databases}'::pg_catalog.regproc[])
            AND a.grantee OPERATOR(pg_catalog.<>) p.proowner
    LOOP
        EXECUTE pg_catalog.format('REVOKE ALL ON %s %s FROM %s', granted.kind, granted.name,
            CASE WHEN granted.grantee OPERATOR(pg_catalog.=) 0 THEN 'PUBLIC'
            ELSE granted.grantee::pg_catalog.regrole::pg_catalog.text END);
    END LOOP;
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
