-- The check last_job. $1 has the rows of job_history, which are null while that cannot be read, and
-- those of cron.sql.
WITH call AS (
    -- The calls of earlier versions have no patterns, and count until this version has made one.
    -- A role's calls say nothing of another's job, but superusers are as one.
    SELECT *, ARRAY[owner, coalesce(lower(name), patterns::text, '')] AS job
    FROM jsonb_to_recordset(nullif($1 -> 'jobs', 'null')) AS (run_id int8, started_at timestamptz, role text,
        outcome text, reason text, name text, every interval, patterns jsonb, command text),
    LATERAL (SELECT CASE WHEN role NOT IN (SELECT rolname FROM pg_roles WHERE rolsuper) THEN role END) its (owner)
), newest AS (
    SELECT DISTINCT ON (job) job, owner, run_id, started_at, name, outcome = 'running' AS is_running,
           run_id = max(run_id) OVER () AS is_last
    FROM call ORDER BY job, run_id DESC
), declared AS (
    SELECT DISTINCT ON (job) job, extract(epoch FROM every) AS period
    FROM call WHERE every IS NOT NULL ORDER BY job, run_id DESC
), ended AS (
    -- While a job runs, its call before still counts.
    SELECT DISTINCT ON (job) * FROM call WHERE outcome <> 'running' ORDER BY job, run_id DESC
), whole AS MATERIALIZED (
    SELECT max(run_id) AS run_id, owner, patterns -> 'databases' AS databases FROM call
    WHERE outcome = 'done' AND patterns @> '{"tables": ["*"]}' AND patterns -> 'exclude' = '[]' GROUP BY 2, 3
), job AS (
    SELECT newest.*, period,
           CASE WHEN newest.owner IS NULL THEN e.command
                ELSE 'SET ROLE ' || quote_ident(newest.owner) || '; ' || e.command || ' RESET ROLE;' END AS command,
           newest.name || CASE WHEN count(*) OVER (PARTITION BY job[2]) > 1
                               THEN coalesce(' of ' || newest.owner, '') ELSE '' END AS title,
           round(extract(epoch FROM clock_timestamp() - newest.started_at)) AS seconds_ago,
           round(period + greatest(period / 2, 120)) AS due_after,
           -- A call with no name is made good by a later one that has done all the tables there.
           CASE WHEN e.outcome <> 'done' AND (newest.name IS NOT NULL OR period IS NOT NULL OR NOT EXISTS (
               SELECT FROM whole w WHERE w.run_id > e.run_id AND coalesce(w.owner = e.owner, w.owner IS NULL)
                 AND (w.databases = e.patterns -> 'databases' OR w.databases @> '["*"]'))) THEN e.outcome END AS trouble,
           -- Earlier versions stored a remedy that ends a process, which may be another by now.
           regexp_replace(e.reason, ' [(]remedy: .*[)]', '') AS reason
    FROM newest LEFT JOIN declared USING (job) LEFT JOIN ended e USING (job)
    WHERE job[2] <> '' OR is_last
), finding (level, subject, value, threshold, problem, remedy) AS (
    SELECT CASE WHEN trouble IN ('killed', 'failed') THEN 2 ELSE (trouble IS NOT NULL OR is_overdue)::int END,
           coalesce(title, 'run ' || run_id), seconds_ago, due_after,
           concat_ws(' ',
               'Its last call ' || CASE trouble WHEN 'failed' THEN trouble ELSE 'was ' || trouble END || '.',
               CASE WHEN trouble IS NOT NULL THEN reason END,
               CASE WHEN is_overdue THEN format(
                   CASE WHEN is_running THEN 'It began %s ago and has not ended, so its next call is overdue.'
                        ELSE 'It has not begun for %s, so it is overdue.' END,
                   justify_hours(make_interval(secs => seconds_ago))) END),
           CASE WHEN is_overdue AND is_running THEN 'SELECT * FROM vacuum_ext.progress; -- on the primary'
                WHEN command IS NULL THEN '/* Correct the call, and make it again. */'
                WHEN is_overdue THEN command || ' -- and see whether the scheduler runs.'
                    ' If the job was changed or retired, call vacuum_ext.reset_history() instead'
                ELSE command || ' -- once the cause has gone' END
    FROM job, LATERAL (SELECT (seconds_ago > due_after AND (NOT is_running OR seconds_ago > 36 * 3600)) IS TRUE)
        AS its (is_overdue)
    WHERE name IS NOT NULL OR period IS NOT NULL OR trouble IS NOT NULL OR is_last
    UNION ALL
    SELECT 2, 'pg_cron job ' || coalesce(jobname, jobid::text), round(extract(epoch FROM clock_timestamp() - start_time)),
           NULL, 'Its last try has failed. ' || coalesce(message, 'cron.job_run_details says why.'),
           format('/* Mend the cause, or change job %s with cron.alter_job(), or unschedule it. */', jobid)
    FROM jsonb_to_recordset($1 -> 'failures') AS (jobid int8, jobname text, start_time timestamptz, message text)
    UNION ALL
    SELECT 1, 'unknown', NULL, NULL, 'vacuum_ext.job_history is locked, not populated, or dropped.',
           'SELECT * FROM vacuum_ext.health() WHERE check_name = ''recording'';'
    WHERE $1 -> 'jobs' = 'null'
)
SELECT 'last_job' AS check_name, current_database() AS database, * FROM finding
UNION ALL
SELECT 'last_job', current_database(), 0, 'none', NULL, NULL, NULL, NULL WHERE NOT EXISTS (TABLE finding)
