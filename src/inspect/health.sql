-- The rows of health(). $1 is the Facts of health.rs.
-- Nothing here opens a user's relation, so no lock on one can make it wait.
WITH counter (check_name, ids, forced, failsafe, own_option) AS (
    SELECT name, ids, forced, greatest(failsafe, (setting * 1.05)::int8), own_option
    FROM (VALUES
        ('xid_age', 'transaction IDs', current_setting('autovacuum_freeze_max_age')::int8,
         current_setting('vacuum_failsafe_age')::int8, 'autovacuum_freeze_max_age'),
        ('mxid_age', 'multixact IDs', ($1 ->> 'forced_mxid_age')::int8,
         current_setting('vacuum_multixact_failsafe_age')::int8, 'autovacuum_multixact_freeze_max_age')
    ) AS known (name, ids, forced, failsafe, own_option),
    LATERAL (SELECT current_setting(own_option)::int8) AS unlowered (setting)
), oldest_table AS (
    -- A table can lower its forced age, so the oldest is the one that is furthest through its own.
    -- Only that one is named, since a name costs several catalog lookups.
    SELECT check_name, oldest.oid::regclass::text AS name, oldest.*
    FROM counter, LATERAL (
        SELECT oid, relpersistence = 't' AS is_temporary, relam = 2 AS is_heap, age, own_forced
        FROM pg_class, LATERAL (SELECT
            CASE check_name WHEN 'xid_age' THEN age(relfrozenxid) ELSE mxid_age(relminmxid) END,
            CASE WHEN reloptions IS NULL THEN forced ELSE least(forced, (
                SELECT option_value::numeric::int8 FROM pg_options_to_table(reloptions)
                WHERE option_name = own_option AND option_value ~ '^ *[0-9]+(e[0-9])? *$')) END
            OFFSET 0) AS its (age, own_forced)
        WHERE relkind IN ('r', 'm', 't') AND relfrozenxid <> '0' AND relminmxid <> '0'
        ORDER BY age > failsafe DESC, age::float8 / greatest(own_forced, 1) DESC LIMIT 1) oldest
), aged (check_name, database, subject, age, forced, remedy) AS (
    SELECT check_name, current_database()::text, name, age, own_forced,
           CASE WHEN is_temporary THEN 'SELECT * FROM vacuum_ext.blockers(); -- names its connection'
                WHEN NOT is_heap THEN format('VACUUM (FREEZE) %s;', name)
                ELSE format('CALL vacuum_ext.run(%L, "freeze" => true);', name) END
    FROM oldest_table
    UNION ALL
    SELECT check_name, datname, datname,
           CASE check_name WHEN 'xid_age' THEN age(datfrozenxid) ELSE mxid_age(datminmxid) END, forced,
           CASE WHEN datallowconn THEN format('CALL vacuum_ext.maintain(databases => ARRAY[%L]);',
                                              '"' || replace(datname, '"', '""') || '"')
                ELSE 'Only autovacuum can work in it. See that nothing holds the horizon.' END
    FROM counter, pg_database WHERE datname <> current_database() AND datconnlimit <> -2
), holder AS (
    -- A standby's time is that of its connection, and a temporary table holds only its own age.
    SELECT kind, identifier, database, xid_age, remedy, forced,
           xid_age >= forced AS keeps_unfrozen,
           coalesce(kind NOT IN ('standby', 'temp_table') AND since < now() - interval '1 day', false) AS is_stale
    FROM jsonb_to_recordset($1 -> 'holders')
        AS (kind text, identifier text, database text, xid_age int8, since timestamptz, remedy text),
        LATERAL (SELECT least(($1 ->> 'table_age')::int8, own_forced)
                 FROM oldest_table WHERE check_name = 'xid_age') AS its (forced)
), job AS (
    SELECT *, lead(seconds_ago) OVER (ORDER BY run_id DESC) - seconds_ago AS gap,
           row_number() OVER (ORDER BY run_id DESC) AS place
    FROM jsonb_to_recordset(nullif($1 -> 'jobs', 'null'))
        AS (run_id int8, seconds_ago float8, outcome text, reason text)
), rhythm AS (
    -- The longest gap, since a schedule may leave out weekends. One gap is not yet a rhythm.
    SELECT CASE WHEN count(gap) >= 2 THEN round(greatest(max(gap) * 1.5, 120)) END AS due_after,
           round(min(seconds_ago)) AS seconds_ago, max(run_id) AS newest
    FROM job WHERE place <= 15
), flaw (place, problem, remedy) AS (
    -- The remedies of several flaws are pasted together, so each is a statement or a comment.
    SELECT 1, format('vacuum_ext.%s %s.', relation, CASE trouble
               WHEN 'locked' THEN 'is locked, so runs are not recorded'
               WHEN 'keyless' THEN 'has no valid key, so runs are not recorded'
               WHEN 'altered' THEN 'has been altered or dropped, so runs are not recorded'
               ELSE 'is not populated, so it cannot be read' END),
           CASE trouble
               WHEN 'locked' THEN 'SELECT DISTINCT l.pid FROM pg_catalog.pg_locks l'
                   ' JOIN pg_catalog.pg_class c ON c.oid = l.relation'
                   ' JOIN pg_catalog.pg_database d ON d.oid = l.database'
                   ' WHERE d.datname = pg_catalog.current_database()'
                   ' AND c.relnamespace = ''vacuum_ext''::pg_catalog.regnamespace'
                   ' AND l.mode IN (''ShareLock'', ''ShareRowExclusiveLock'', ''ExclusiveLock'', ''AccessExclusiveLock'');'
               WHEN 'keyless' THEN format('CREATE UNIQUE INDEX ON vacuum_ext.%I (%s, number, run_id);',
                   relation, CASE relation WHEN 'job_rows' THEN 'role_oid' ELSE 'datid, relid' END)
               WHEN 'altered' THEN '/* Undo the change, or drop and create the extension, which loses its history. */'
               ELSE format('REFRESH MATERIALIZED VIEW vacuum_ext.%I;', relation) END
    FROM jsonb_to_recordset($1 -> 'flaws') AS (relation text, trouble text)
    UNION ALL
    SELECT 2, format('The extension is at version %s, and its update is due.', $1 ->> 'older_version'),
           'ALTER EXTENSION vacuum_ext UPDATE;'
    WHERE $1 ->> 'older_version' IS NOT NULL
), finding (level, check_name, database, subject, value, threshold, problem, remedy) AS (
    SELECT (age > aged.forced)::int + (age > failsafe)::int, check_name, database, subject, age::float8,
           CASE WHEN age > failsafe THEN failsafe ELSE aged.forced END::float8,
           format('It is %s %s old, past the age of %s.', age, ids,
                  CASE WHEN age > failsafe THEN 'the wraparound failsafe' ELSE 'a forced vacuum' END),
           remedy
    FROM aged JOIN counter USING (check_name)
    UNION ALL
    SELECT coalesce((percent > 50)::int + (percent > 75)::int, 0), 'multixact_members', NULL, 'cluster',
           percent, CASE WHEN percent > 75 THEN 75 ELSE 50 END,
           format('%s%% of the space for multixact members is used.', percent),
           'CALL vacuum_ext.maintain(databases => ''{*}'');'
    FROM round(($1 ->> 'members_used')::numeric * 100, 2) AS percent
    UNION ALL
    (SELECT coalesce((keeps_unfrozen OR is_stale)::int, 0), 'horizon', database,
            coalesce(kind || ' ' || identifier, 'nobody'), coalesce(xid_age, 0),
            coalesce(forced, ($1 ->> 'table_age')::int8),
            CASE WHEN keeps_unfrozen THEN 'It keeps tables from being frozen.'
                 ELSE 'It has held back cleanup for over a day.' END, remedy
     FROM (SELECT) always LEFT JOIN holder ON true
     ORDER BY 1 DESC, xid_age DESC LIMIT 1)
    UNION ALL
    SELECT (count(*) > 0)::int, 'recording', current_database(), 'vacuum_ext', count(*), 0,
           string_agg(problem, ' ' ORDER BY place, problem),
           (SELECT string_agg(remedy, ' ' ORDER BY place, remedy)
            FROM (SELECT DISTINCT place, remedy FROM flaw) once)
    FROM flaw
    UNION ALL
    -- While a job runs, the one before it still counts.
    SELECT CASE WHEN outcome IN ('killed', 'failed') THEN 2
                ELSE ((outcome = 'incomplete' OR is_overdue OR $1 -> 'jobs' = 'null') IS TRUE)::int END,
           'last_job', current_database(), coalesce('run ' || coalesce(run_id, newest), 'none'),
           rhythm.seconds_ago, due_after,
           CASE WHEN $1 -> 'jobs' = 'null' THEN 'vacuum_ext.job_history is locked, not populated, or dropped.'
                ELSE concat_ws(' ',
                    CASE WHEN outcome <> 'done' THEN format('The last job %s. %s',
                        CASE outcome WHEN 'failed' THEN outcome ELSE 'was ' || outcome END, reason) END,
                    CASE WHEN is_overdue THEN format('No job has begun for %s, so one is overdue.',
                        justify_hours(make_interval(secs => rhythm.seconds_ago))) END) END,
           CASE WHEN $1 -> 'jobs' = 'null' THEN 'SELECT * FROM vacuum_ext.health() WHERE check_name = ''recording'';'
                WHEN is_overdue THEN 'See whether the scheduler runs, as in cron.job_run_details.'
                ELSE 'SELECT * FROM vacuum_ext.job_history ORDER BY run_id DESC LIMIT 5;' END
    FROM rhythm
    CROSS JOIN LATERAL (SELECT rhythm.seconds_ago > due_after) AS its (is_overdue)
    LEFT JOIN (SELECT run_id, outcome, reason FROM job WHERE outcome <> 'running'
               ORDER BY run_id DESC LIMIT 1) ended ON true
)
SELECT ('[0:2]={ok,warning,critical}'::text[])[level] AS severity, check_name, database, subject,
       value, threshold, CASE WHEN level > 0 THEN problem END AS problem,
       CASE WHEN level > 0 THEN remedy END AS remedy
FROM finding
ORDER BY level DESC, check_name, value DESC, subject
