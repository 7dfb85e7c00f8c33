-- This also finishes the update from 0.1.0. The helpers come first, and are dropped at the end.

DO $$
BEGIN
    CREATE FUNCTION vacuum_ext.run_outside_script(role oid, command text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'vacuum_ext_run_outside_script';
EXCEPTION WHEN undefined_function THEN
    RAISE object_not_in_prerequisite_state USING
        MESSAGE = 'this connection has loaded an older library of vacuum_ext',
        HINT = 'Run the update in a new connection. If the library is preloaded, restart the server first.';
END $$;

-- The server's own hint would be to use CASCADE.
CREATE PROCEDURE vacuum_ext.drop_unless_used(object text, instead text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    dependents text;
BEGIN
    EXECUTE 'DROP ' || object;
EXCEPTION WHEN dependent_objects_still_exist THEN
    GET STACKED DIAGNOSTICS dependents = PG_EXCEPTION_DETAIL;
    RAISE dependent_objects_still_exist USING
        MESSAGE = 'cannot update vacuum_ext, because other objects depend on one that the update drops',
        DETAIL = dependents,
        HINT = format('Save each definition, as with pg_get_viewdef(), and drop the object. '
            'Update, and then create it again over %s.', instead);
END $$;

-- Leaves exactly the rights `wanted`, each given by its own grantor so that a REVOKE cascades.
CREATE PROCEDURE vacuum_ext.set_rights(routine regprocedure, wanted aclitem[])
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    me oid := (SELECT oid FROM pg_roles WHERE rolname = current_user);
    pending aclitem[] := wanted;
    granted record;
BEGIN
    FOR granted IN
        SELECT grantee FROM pg_proc, aclexplode(coalesce(proacl, acldefault('f', proowner))) WHERE oid = routine
    LOOP
        PERFORM vacuum_ext.run_outside_script(me, format('REVOKE ALL ON ROUTINE %s FROM %s',
            routine::oid::regproc, coalesce(nullif(granted.grantee, 0)::regrole::text, 'PUBLIC')));
    END LOOP;
    WHILE cardinality(pending) > 0 LOOP
        -- A role can pass on a right only after it has got it. A superuser grants as the owner.
        SELECT item, a.*, has_function_privilege(grantor, routine, 'EXECUTE WITH GRANT OPTION')
            AND has_schema_privilege(grantor, 'vacuum_ext', 'USAGE') AS is_able
        INTO granted FROM unnest(pending) WITH ORDINALITY AS list (item, place), aclexplode(ARRAY[item]) a
        ORDER BY is_able DESC, place LIMIT 1;
        PERFORM vacuum_ext.run_outside_script(CASE WHEN granted.is_able THEN granted.grantor ELSE me END,
            format('GRANT EXECUTE ON ROUTINE %s TO %s %s', routine::oid::regproc,
                coalesce(nullif(granted.grantee, 0)::regrole::text, 'PUBLIC'),
                CASE WHEN granted.is_grantable THEN 'WITH GRANT OPTION' END));
        pending := array_remove(pending, granted.item);
    END LOOP;
    IF NOT (SELECT proacl @> wanted FROM pg_proc WHERE oid = routine) THEN
        RAISE WARNING 'some rights on % now count as granted by its owner', routine::oid::regproc USING
            DETAIL = format('They were %s.', wanted),
            HINT = 'Their grantor is now a superuser, or can no longer grant them. Revoke them as the owner.';
    END IF;
END $$;

-- Other arguments make a routine another one. It gets the owner and the rights of the old one.
-- A routine that has `last_argument` already stays as it is, with the views over it.
CREATE PROCEDURE vacuum_ext.recreate(name text, last_argument text, definition text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    routine text := format('vacuum_ext.%I', name);
    was pg_proc;
BEGIN
    SELECT * INTO was FROM pg_proc WHERE oid = to_regproc(routine);
    IF last_argument = ANY (was.proargnames) THEN
        RETURN;
    ELSIF was.oid IS NOT NULL THEN
        CALL vacuum_ext.drop_unless_used('ROUTINE ' || routine, routine);
    END IF;
    EXECUTE definition;
    IF was.oid IS NOT NULL THEN
        EXECUTE format('ALTER ROUTINE %s OWNER TO %s', routine, was.proowner::regrole);
        CALL vacuum_ext.set_rights(routine::regproc::oid, coalesce(was.proacl, acldefault('f', was.proowner)));
    END IF;
END $$;

-- reset_history() also empties every role's job log, so the old right does not imply the new one.
DO $$
DECLARE
    roles pg_catalog.text;
BEGIN
    SELECT pg_catalog.string_agg(DISTINCT CASE WHEN a.grantee OPERATOR(pg_catalog.=) 0 THEN 'PUBLIC'
        ELSE a.grantee::pg_catalog.regrole::pg_catalog.text END, ', ')
    INTO roles FROM pg_catalog.pg_class c, pg_catalog.aclexplode(c.relacl) a
    WHERE c.oid OPERATOR(pg_catalog.=) ANY ('{vacuum_ext.saved_state, vacuum_ext.saved_history}'::pg_catalog.regclass[])
        AND a.privilege_type OPERATOR(pg_catalog.=) ANY ('{DELETE, TRUNCATE}')
        AND a.grantee OPERATOR(pg_catalog.<>) c.relowner;
    IF roles IS NOT NULL THEN
        RAISE WARNING 'the right to empty vacuum_ext.saved_history or saved_state ends for %', roles USING
            DETAIL = 'vacuum_ext.reset_history() replaces both tables, and also empties job_history.',
            HINT = 'GRANT EXECUTE ON FUNCTION vacuum_ext.reset_history to the roles that need it.';
    END IF;
END $$;

CALL vacuum_ext.drop_unless_used('TABLE vacuum_ext.saved_state, vacuum_ext.saved_history',
    'vacuum_ext.history or vacuum_ext.reset_history()');
CALL vacuum_ext.drop_unless_used('FUNCTION IF EXISTS vacuum_ext.vacuum_0_1_0', 'vacuum_ext.vacuum');
CALL vacuum_ext.drop_unless_used('FUNCTION IF EXISTS vacuum_ext.explain_0_1_0', 'vacuum_ext.explain');
DROP FUNCTION IF EXISTS vacuum_ext.empty_rows;

CREATE FUNCTION vacuum_ext.reset_history() RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE
AS 'MODULE_PATHNAME', 'vacuum_ext_reset_history';
COMMENT ON FUNCTION vacuum_ext.reset_history IS
    'Empties history and job_history, and forgets what earlier runs left for the next.';

-- These change nothing. They lock each view before its rows, as a reader does.
ALTER VIEW vacuum_ext.history SET (security_barrier = true);
ALTER VIEW vacuum_ext.job_history SET (security_barrier = true);

-- A materialized view cannot gain a column, so new ones take the rows over. Older evidence for
-- relfrozenxid misses an XID that a multixact has carried to a block that was done. The position stays.
ALTER MATERIALIZED VIEW vacuum_ext.state_rows RENAME TO old_state_rows;
ALTER MATERIALIZED VIEW vacuum_ext.history_rows RENAME TO old_history_rows;
ALTER MATERIALIZED VIEW vacuum_ext.job_rows RENAME TO old_job_rows;
DROP INDEX IF EXISTS vacuum_ext.state_rows_key, vacuum_ext.history_rows_key, vacuum_ext.job_rows_key;

CREATE OR REPLACE FUNCTION vacuum_ext.rows_of(name text) RETURNS SETOF record
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF name = 'state_rows' THEN
        RETURN QUERY SELECT relid, number, run_id,
            CASE WHEN state -> 'pass' ? 'evidence' THEN jsonb_set(state, '{pass,evidence}', 'null') ELSE state END,
            0::oid
        FROM vacuum_ext.old_state_rows;
    ELSIF name = 'job_rows' THEN
        RETURN QUERY SELECT *, NULL::text, NULL::bigint, NULL::bigint, NULL::bigint, NULL::bigint,
            NULL::interval, NULL::jsonb, NULL::text
        FROM vacuum_ext.old_job_rows;
    ELSE
        RETURN QUERY SELECT *, 0::oid, NULL::text, NULL::oid FROM vacuum_ext.old_history_rows;
    END IF;
END $$;

CREATE MATERIALIZED VIEW vacuum_ext.state_rows USING heap WITH (vacuum_truncate = false) AS
SELECT * FROM vacuum_ext.rows_of('state_rows') AS kept (
    relid oid,
    number bigint,
    run_id bigint,
    state jsonb,
    datid oid
) WITH NO DATA;
CREATE UNIQUE INDEX state_rows_key ON vacuum_ext.state_rows (datid, relid, number, run_id);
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
    index_pages_read bigint,
    datid oid,
    database text,
    role_oid oid
) WITH NO DATA;
CREATE UNIQUE INDEX history_rows_key ON vacuum_ext.history_rows (datid, relid, number, run_id);
REFRESH MATERIALIZED VIEW vacuum_ext.history_rows;
COMMENT ON MATERIALIZED VIEW vacuum_ext.history_rows IS 'Private: the rows behind vacuum_ext.history.';

CREATE OR REPLACE VIEW vacuum_ext.history WITH (security_barrier) AS
SELECT h.run_id, h.started_at, h.relation, h.outcome, h.strategy, h.workers, h.pages_scanned,
    h.tuples_removed, h.elapsed_ms, h.parent, h.next_block, h.pages, h.pages_skipped_visible,
    h.pages_skipped_frozen, h.pages_truncated, h.tuples_frozen, h.tuples_live,
    h.tuples_recently_dead, h.lp_dead_left, h.index_rounds, h.indexes_vacuumed,
    h.relfrozenxid_advanced, h.buffer_hits, h.buffer_reads, h.buffer_dirtied, h.wal_bytes,
    h.delay_ms, h.reason, h.details,
    -- An error can quote a row, as when ANALYZE fails on an expression.
    CASE WHEN pg_catalog.pg_has_role(CASE WHEN is_here THEN heap.owner ELSE h.role_oid END, 'USAGE')
        OR pg_catalog.current_setting('is_superuser')::boolean THEN h.error END AS error,
    CASE WHEN is_here THEN h.relid END AS relid, h.lp_dead_freed, h.index_pages_read,
    CASE WHEN is_here THEN pg_catalog.current_database()::text ELSE h.database END AS database
FROM vacuum_ext.history_rows h
CROSS JOIN LATERAL (SELECT h.datid OPERATOR(pg_catalog.=) 0) AS its (is_here)
-- Citus hides its shards from each query level that reads pg_class.
LEFT JOIN (SELECT oid, relowner, relisshared FROM pg_catalog.pg_class) c
    ON is_here AND c.oid OPERATOR(pg_catalog.=) h.right_on
CROSS JOIN LATERAL (SELECT coalesce(c.relowner, (
    SELECT s.refobjid FROM pg_catalog.pg_shdepend s
    JOIN pg_catalog.pg_database d ON d.oid OPERATOR(pg_catalog.=) s.dbid
    WHERE is_here AND d.datname OPERATOR(pg_catalog.=) pg_catalog.current_database()
        AND s.classid OPERATOR(pg_catalog.=) 'pg_catalog.pg_class'::pg_catalog.regclass::pg_catalog.oid
        AND s.objid OPERATOR(pg_catalog.=) h.right_on AND s.deptype OPERATOR(pg_catalog.=) 'o'))) AS heap (owner)
WHERE pg_catalog.pg_has_role('pg_stat_scan_tables', 'USAGE')
    OR (NOT is_here AND pg_catalog.pg_has_role(h.role_oid, 'USAGE'))
    OR (is_here AND pg_catalog.pg_has_role('pg_database_owner', 'USAGE') AND c.relisshared IS NOT TRUE)
    OR CASE WHEN pg_catalog.current_setting('server_version_num')::integer OPERATOR(pg_catalog.<) 170000
        THEN pg_catalog.pg_has_role(heap.owner, 'USAGE')
        ELSE is_here AND pg_catalog.has_table_privilege(h.right_on, 'MAINTAIN') END;
COMMENT ON VIEW vacuum_ext.history IS
    'The last runs on each heap that you may inspect, in any database that a job here visits, under the names that they had then.';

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

CREATE OR REPLACE VIEW vacuum_ext.job_history WITH (security_barrier) AS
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

CALL vacuum_ext.drop_unless_used('MATERIALIZED VIEW vacuum_ext.old_job_rows', 'vacuum_ext.job_history');
CALL vacuum_ext.drop_unless_used('MATERIALIZED VIEW vacuum_ext.old_state_rows, vacuum_ext.old_history_rows',
    'vacuum_ext.history');

CREATE OR REPLACE FUNCTION vacuum_ext.rows_of(name text) RETURNS SETOF record
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY EXECUTE format('TABLE vacuum_ext.%I', name);
END $$;

CREATE FUNCTION vacuum_ext.start(
    databases text[] DEFAULT '{*}',
    tables text[] DEFAULT '{*}',
    exclude text[] DEFAULT '{}',
    jobs integer DEFAULT NULL,
    cost_delay_ms double precision DEFAULT NULL,
    cost_limit integer DEFAULT NULL,
    max_cost_limit integer DEFAULT NULL,
    max_wal_rate text DEFAULT NULL,
    max_standby_lag text DEFAULT NULL,
    reindex boolean DEFAULT false
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE
AS 'MODULE_PATHNAME', 'vacuum_ext_start';
COMMENT ON FUNCTION vacuum_ext.start IS
    'Starts the launcher, which does autovacuum''s work all day, or replaces its arguments.';

CREATE FUNCTION vacuum_ext.stop() RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE
AS 'MODULE_PATHNAME', 'vacuum_ext_stop';
COMMENT ON FUNCTION vacuum_ext.stop IS 'Ends the launcher and its runs, and keeps it from coming back.';

CREATE FUNCTION vacuum_ext.resume() RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE
AS 'MODULE_PATHNAME', 'vacuum_ext_resume';
COMMENT ON FUNCTION vacuum_ext.resume IS
    'Starts the launcher again after a restart or a failover, unless it runs or was stopped.';

CREATE FUNCTION vacuum_ext.launcher() RETURNS TABLE (
    state text, pid integer, since timestamptz, role regrole, databases text[], tables text[],
    exclude text[], jobs integer, cost_delay_ms double precision, cost_limit integer,
    max_cost_limit integer, max_wal_rate bigint, max_standby_lag bigint, reindex boolean,
    current_cost_limit integer, tables_due integer, tables_running integer, reason text)
LANGUAGE c VOLATILE PARALLEL UNSAFE ROWS 1
AS 'MODULE_PATHNAME', 'vacuum_ext_launcher';
COMMENT ON FUNCTION vacuum_ext.launcher IS 'The row of the view vacuum_ext.launcher.';

CREATE VIEW vacuum_ext.launcher AS SELECT * FROM vacuum_ext.launcher();
COMMENT ON VIEW vacuum_ext.launcher IS 'Whether the launcher runs, with which arguments, and how it is doing.';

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

CREATE FUNCTION vacuum_ext.relation_name(datid oid, relid oid) RETURNS SETOF text
LANGUAGE c VOLATILE PARALLEL UNSAFE ROWS 1
AS 'MODULE_PATHNAME', 'vacuum_ext_relation_name';
COMMENT ON FUNCTION vacuum_ext.relation_name IS
    'The name of a relation in any database, for those who may see it. The view progress uses it.';

-- What is new belongs to the store's owner, and ALTER DEFAULT PRIVILEGES must not open it. The owner
-- comes before the rights, because the server's record of initial rights names the owner.
DO $$
DECLARE
    object pg_catalog.text;
    granted record;
BEGIN
    FOREACH object IN ARRAY ARRAY['FUNCTION vacuum_ext.reset_history', 'FUNCTION vacuum_ext.start',
        'FUNCTION vacuum_ext.stop', 'FUNCTION vacuum_ext.resume', 'FUNCTION vacuum_ext.launcher', 'VIEW vacuum_ext.launcher',
        'MATERIALIZED VIEW vacuum_ext.state_rows', 'MATERIALIZED VIEW vacuum_ext.history_rows',
        'MATERIALIZED VIEW vacuum_ext.job_rows', 'TYPE vacuum_ext.forecast', 'FUNCTION vacuum_ext.preview',
        'FUNCTION vacuum_ext.relation_name']
    LOOP
        EXECUTE pg_catalog.format('ALTER %s OWNER TO %s', object, relowner::pg_catalog.regrole)
        FROM pg_catalog.pg_class WHERE oid OPERATOR(pg_catalog.=) 'vacuum_ext.run_id'::pg_catalog.regclass;
    END LOOP;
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
        WHERE p.oid OPERATOR(pg_catalog.=) 'vacuum_ext.reset_history'::pg_catalog.regproc
            AND a.grantee OPERATOR(pg_catalog.<>) p.proowner
    LOOP
        EXECUTE pg_catalog.format('REVOKE ALL ON %s %s FROM %s', granted.kind, granted.name,
            CASE WHEN granted.grantee OPERATOR(pg_catalog.=) 0 THEN 'PUBLIC'
            ELSE granted.grantee::pg_catalog.regrole::pg_catalog.text END);
    END LOOP;
END $$;
GRANT SELECT ON vacuum_ext.launcher TO PUBLIC;

-- CASCADE reaches a user's table that is OF such a type.
ALTER TYPE vacuum_ext.relation_bloat ADD ATTRIBUTE wal_bytes bigint CASCADE;
ALTER TYPE vacuum_ext.finding ADD ATTRIBUTE time_left interval CASCADE;
ALTER FUNCTION vacuum_ext.health PARALLEL UNSAFE;
COMMENT ON FUNCTION vacuum_ext.health IS
    'Checks ages, the horizon, backlogs, the launcher and each job in the whole cluster, worst first.';

CREATE OR REPLACE VIEW vacuum_ext.progress AS
SELECT
    run.pid,
    db.datname::pg_catalog.text AS database,
    CASE WHEN db.datname OPERATOR(pg_catalog.=) pg_catalog.current_database()
        THEN run.relid::pg_catalog.regclass::pg_catalog.text
        ELSE coalesce((SELECT vacuum_ext.relation_name(run.datid, run.relid)), run.relid::pg_catalog.text)
    END AS relation,
    ('[0:9]={plan,scan,indexes,reap,cleanup,truncate,finish,move,wait,rebuild}'::pg_catalog.text[])[run.param1]
        AS phase,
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
            ELSE coalesce((SELECT vacuum_ext.relation_name(run.datid, run.param16::pg_catalog.oid)),
                run.param16::pg_catalog.text)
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
FROM (
    SELECT pid, datid, relid, param1, param2, param3,
        param13, param14, param15, param16, param17, param18, param19, param20
    FROM pg_catalog.pg_stat_get_progress_info('VACUUM') AS entry
    UNION ALL
    -- During a rebuild the entry is the server's, which leaves us other slots.
    SELECT pid, datid, relid, 9 AS param1, NULL AS param2, NULL AS param3,
        param19 AS param13, param18 AS param14, NULL AS param15, param7 AS param16,
        param20 AS param17, NULL AS param18, NULL AS param19, NULL AS param20
    FROM pg_catalog.pg_stat_get_progress_info('CREATE INDEX') AS build
    WHERE param20 OPERATOR(pg_catalog.=) x'766163657874'::bigint
) AS run
LEFT JOIN pg_catalog.pg_database AS db ON db.oid OPERATOR(pg_catalog.=) run.datid
LEFT JOIN pg_catalog.pg_stat_activity AS activity ON activity.pid OPERATOR(pg_catalog.=) run.pid
CROSS JOIN LATERAL (SELECT run.param17 OPERATOR(pg_catalog.=) x'766163657874'::bigint) AS mark (is_ours)
CROSS JOIN LATERAL (SELECT CASE
    WHEN run.param1 OPERATOR(pg_catalog.=) ANY ('{5, 6}'::bigint[]) THEN 1000
    WHEN is_ours THEN CASE WHEN run.param19 OPERATOR(pg_catalog.>=) 0 THEN run.param19 END
    -- Of its own vacuums, the server tells only how far the scan has come.
    WHEN run.param1 OPERATOR(pg_catalog.=) 1 AND run.param2 OPERATOR(pg_catalog.>) 0
        THEN (run.param3 OPERATOR(pg_catalog.*) 1000) OPERATOR(pg_catalog./) run.param2
END) AS done (permille);

CALL vacuum_ext.recreate('vacuum', 'max_standby_lag', $sql$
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
$sql$);

CALL vacuum_ext.recreate('explain', 'max_standby_lag', $sql$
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
$sql$);

CALL vacuum_ext.recreate('run', 'replace_autovacuum', $sql$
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
$sql$);

CALL vacuum_ext.recreate('maintain', 'every', $sql$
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
$sql$);

CALL vacuum_ext.recreate('shrink', 'lock_timeout', $sql$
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
$sql$);

DROP ROUTINE vacuum_ext.recreate, vacuum_ext.set_rights, vacuum_ext.drop_unless_used,
    vacuum_ext.run_outside_script;
