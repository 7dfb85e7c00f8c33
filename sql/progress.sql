CREATE FUNCTION vacuum_ext.relation_name(datid oid, relid oid) RETURNS SETOF text
LANGUAGE c VOLATILE PARALLEL UNSAFE ROWS 1
AS 'MODULE_PATHNAME', 'vacuum_ext_relation_name';
COMMENT ON FUNCTION vacuum_ext.relation_name IS
    'The name of a relation in any database, for those who may see it. The view progress uses it.';

-- The leader fills the last eight slots of its entry, which the server leaves unused. They are
-- named in src/pg/stats/progress.rs.
CREATE VIEW vacuum_ext.progress AS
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
COMMENT ON VIEW vacuum_ext.progress IS
    'A row for each vacuum that is running in the cluster: its phase, how far it is, and the time left.';
GRANT SELECT ON vacuum_ext.progress TO PUBLIC;
