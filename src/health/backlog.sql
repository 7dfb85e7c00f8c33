-- The check backlog. $1 is the Horizons of mod.rs.
WITH patience (naptime) AS (
    SELECT extract(epoch FROM current_setting('autovacuum_naptime')::interval)::float8
), backlog AS (
    SELECT b.*, datname, format('%s has %s dead rows, which take about %s.',
               CASE WHEN is_toast THEN 'Its TOAST table' ELSE 'It' END, rows,
               pg_size_pretty(bytes >> 20 << 20)) AS size
    FROM jsonb_to_recordset($1 -> 'backlogs') AS b (
        datid oid, relid oid, name text, is_toast bool, is_catalog bool, rows int8, bytes int8, least_bytes int8,
        was_read bool, deleter_age int8, has_autovacuum bool, vacuumed_seconds_ago float8, seen_seconds_ago float8)
    JOIN pg_database d ON d.oid = datid
), holder AS (
    -- A standby's own time is that of its connection. Earlier readings tell how long it has stood still.
    SELECT h.*, greatest(CASE WHEN kind <> 'standby' THEN extract(epoch FROM clock_timestamp() - since) END, (
               SELECT max(seconds) FROM jsonb_to_recordset($1 -> 'spans') AS (seconds float8, xids int8)
               WHERE xids < xid_age)) AS seconds, kind = 'standby' OR detail = 'physical, active' AS is_feedback
    FROM jsonb_to_recordset($1 -> 'holders') AS h (kind text, identifier text, database text, xid_age int8,
        own_age int8, other_age int8, since timestamptz, remedy text, detail text)
    WHERE kind <> 'temp_table'
), judged AS (
    SELECT b.*, held.holder, held.remedy AS release, vacuum.*,
           greatest(seen_seconds_ago, vacuum.seconds) > CASE WHEN has_autovacuum THEN 60 * naptime ELSE 36 * 3600 END
               AS has_lasted
    FROM patience, backlog b
    -- Any query holds the horizon for a moment. It counts once it has lasted, or a vacuum has met it.
    LEFT JOIN LATERAL (
        SELECT kind || ' ' || identifier AS holder, remedy FROM holder, LATERAL (SELECT
            CASE WHEN is_catalog AND kind = 'replication_slot' THEN xid_age
                 WHEN database = datname THEN own_age ELSE other_age END) reach (age)
        WHERE age >= coalesce(deleter_age, CASE WHEN NOT was_read AND seconds > vacuumed_seconds_ago THEN 1 END)
          AND age > 0
          AND CASE WHEN is_feedback THEN seconds > greatest(naptime, 60)
                   ELSE seconds > least(naptime, vacuumed_seconds_ago) END
        ORDER BY age DESC, seconds DESC LIMIT 1) held ON true
    LEFT JOIN LATERAL (
        SELECT p.pid, backend_type = 'autovacuum worker' AS is_autovacuum,
               backend_type IN ('vacuum_ext worker', 'vacuum_ext job') AS is_ours,
               query ~ 'to prevent wraparound[)]$' AS is_forced,
               extract(epoch FROM clock_timestamp() - xact_start)::float8 AS seconds
        FROM pg_stat_get_progress_info('VACUUM') p, pg_stat_get_activity(p.pid) a
        WHERE (p.datid, p.relid) = (b.datid, b.relid) LIMIT 1) vacuum ON true
), finding AS (
    SELECT 1 AS level, datname AS database, coalesce(name, 'a table') AS subject, bytes AS value,
           least_bytes AS threshold,
           size || ' ' || CASE
               WHEN holder IS NOT NULL THEN format('No vacuum can remove them while %s holds the horizon.', holder)
               WHEN is_autovacuum THEN format('Autovacuum worker %s does not keep up at its throttle.', pid)
               WHEN pid IS NOT NULL THEN format('The vacuum in process %s does not keep up at its throttle.', pid)
               ELSE 'No vacuum has worked them off in ample time.' END AS problem,
           CASE WHEN holder IS NOT NULL THEN release
                WHEN name IS NULL THEN 'SELECT * FROM vacuum_ext.health(); -- as a member of pg_monitor'
                WHEN is_ours
                THEN '/* Raise max_cost_limit of the launcher, or cost_limit or max_wal_rate of the job. */'
                WHEN NOT is_autovacuum
                THEN '/* Cancel it, and run it with a lower vacuum_cost_delay, or a higher cost_limit or max_wal_rate. */'
                -- Any other autovacuum gives way to whoever queues behind it.
                WHEN datname = current_database() THEN format('CALL vacuum_ext.run(%L%s);', name,
                            CASE WHEN is_autovacuum AND is_forced THEN ', replace_autovacuum => true' END)
                ELSE format('CALL vacuum_ext.maintain(databases => ARRAY[%L], tables => ARRAY[%L]%s);',
                            '"' || replace(datname, '"', '""') || '"', name,
                            CASE WHEN is_autovacuum THEN ', replace_autovacuum => true' END) END AS remedy
    FROM judged WHERE holder IS NOT NULL OR has_lasted
)
SELECT 'backlog' AS check_name, * FROM finding
UNION ALL
SELECT 'backlog', 0, NULL, 'cluster', coalesce(max(bytes), 0), NULL, NULL, NULL FROM backlog
HAVING NOT EXISTS (TABLE finding)
