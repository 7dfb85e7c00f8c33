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
GRANT SELECT ON vacuum_ext.launcher TO PUBLIC;
