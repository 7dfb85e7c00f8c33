-- pg_cron's jobs in this database that call us, and whose last try has failed. Its log has no index
-- by job, so only the newest tries are searched. This runs as their owner, and $1 has the caller's OID
-- and the rows of job_history. An error can quote a row, so it is for the job's own role alone.
SELECT j.jobid, j.jobname, last.start_time,
       CASE WHEN is_own THEN split_part(last.return_message, E'\n', 1) END AS message
FROM cron.job j, LATERAL (
    SELECT * FROM cron.job_run_details d
    WHERE d.jobid = j.jobid AND d.status IN ('succeeded', 'failed')
      AND d.runid > (SELECT max(runid) FROM cron.job_run_details) - 100000
    ORDER BY d.runid DESC LIMIT 1) last,
    LATERAL (SELECT EXISTS (SELECT FROM pg_roles WHERE rolname = j.username
                            AND pg_has_role(($1 ->> 0)::oid, oid, 'USAGE'))) AS its (is_own)
WHERE (is_own OR pg_has_role(($1 ->> 0)::oid, 'pg_read_all_stats', 'USAGE'))
  AND j.active AND j.database = current_database() AND j.command ~* 'vacuum_ext'
  AND last.status = 'failed' AND last.command = j.command
  -- A call that has reached us has its own row.
  AND NOT EXISTS (
    SELECT FROM jsonb_to_recordset(nullif($1 -> 1, 'null'))
        AS (started_at timestamptz, finished_at timestamptz, role text, outcome text, reason text)
    WHERE role = j.username AND outcome NOT IN ('done', 'running') AND CASE
        -- A refusal is over at once, and pg_cron's times for a background worker are not that exact.
        WHEN reason LIKE 'It was refused: %'
        THEN strpos(last.return_message, substring(reason FROM '^It was refused: (.*)[.]$')) IS DISTINCT FROM 0
            AND started_at BETWEEN last.start_time - interval '1 min'
                AND coalesce(last.end_time + interval '1 min', 'infinity')
        ELSE started_at >= last.start_time
            AND coalesce(finished_at, started_at) <= coalesce(last.end_time, 'infinity') END)
