-- The checks recording, autovacuum and launcher. $1 is the Setup of mod.rs.
WITH flaw (place, problem, remedy) AS (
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
                   ' AND c.relnamespace = ''vacuum_ext''::pg_catalog.regnamespace::pg_catalog.oid'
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
), launcher AS (
    SELECT *, (($1 ->> 'now')::int8 - unhindered_at) / 1000000 AS seconds,
           10 * extract(epoch FROM current_setting('autovacuum_naptime')::interval) AS patience
    FROM jsonb_to_record(coalesce(nullif($1 -> 'launcher', 'null'), '{}'))
        AS (state text, reason text, unhindered_at int8)
)
SELECT (count(*) > 0)::int AS level, 'recording' AS check_name, current_database() AS database,
       'vacuum_ext' AS subject, count(*)::float8 AS value, 0::float8 AS threshold,
       string_agg(problem, ' ' ORDER BY place, problem) AS problem,
       (SELECT string_agg(remedy, ' ' ORDER BY place, remedy) FROM (SELECT DISTINCT place, remedy FROM flaw) once)
           AS remedy
FROM flaw
UNION ALL
SELECT (count(*) > 0)::int, 'autovacuum', NULL, 'cluster', count(*), 0,
       format('Autovacuum comes only against wraparound, because %s %s off.',
              string_agg(name, ' and '), CASE count(*) WHEN 1 THEN 'is' ELSE 'are' END),
       string_agg(format('ALTER SYSTEM SET %s = on; ', name), '') || 'SELECT pg_reload_conf();'
FROM unnest('{autovacuum,track_counts}'::text[]) name WHERE NOT current_setting(name)::bool
UNION ALL
SELECT ((state = 'missing' OR seconds > patience) IS TRUE)::int, 'launcher', NULL, coalesce(state, 'unknown'),
       seconds, patience,
       CASE WHEN state = 'missing' THEN 'It was started, and is not running.'
            ELSE concat_ws(' ', format('It has been held up for %s.', justify_hours(make_interval(secs => seconds))),
                           reason) END,
       CASE WHEN state = 'missing' THEN 'SELECT vacuum_ext.resume();'
            WHEN reason IS NULL THEN 'SELECT pg_catalog.pg_terminate_backend(pid) FROM vacuum_ext.launcher; -- it starts again'
            ELSE '/* Mend what holds it up. It keeps trying. */' END
FROM launcher
