-- The library writes two materialized views directly. They are not tables, because every permanent
-- table is in a publication FOR ALL TABLES, and because SQL cannot write to them: forged state
-- could advance a relfrozenxid. Neither is dumped, since saved state describes this cluster's files.
-- Each is keyed by a database, which is 0 for this one, a relation and a number that counts up for
-- it. No vacuum truncates them, because a run does not wait for their locks.

CREATE SEQUENCE vacuum_ext.run_id;
COMMENT ON SEQUENCE vacuum_ext.run_id IS 'Private: numbers the runs in vacuum_ext.history.';

CREATE FUNCTION vacuum_ext.rows_of(name text) RETURNS SETOF record
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY EXECUTE format('TABLE vacuum_ext.%I', name);
END $$;
COMMENT ON FUNCTION vacuum_ext.rows_of IS
    'Private: lets a materialized view select from itself, so that REFRESH loses nothing.';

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

CREATE FUNCTION vacuum_ext.reset_history() RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE
AS 'MODULE_PATHNAME', 'vacuum_ext_reset_history';
COMMENT ON FUNCTION vacuum_ext.reset_history IS
    'Empties history and job_history, and forgets what earlier runs left for the next.';

-- ALTER DEFAULT PRIVILEGES must not open what is private.
DO $$
DECLARE
    granted record;
BEGIN
    FOR granted IN
        SELECT 'TABLE' AS kind, c.oid::pg_catalog.regclass::pg_catalog.text AS name, a.grantee
        FROM pg_catalog.pg_class c, pg_catalog.aclexplode(c.relacl) a
        WHERE c.oid OPERATOR(pg_catalog.=) ANY (
                '{vacuum_ext.run_id, vacuum_ext.state_rows, vacuum_ext.history_rows}'::pg_catalog.regclass[])
            AND a.grantee OPERATOR(pg_catalog.<>) c.relowner
        UNION
        SELECT 'FUNCTION', p.oid::pg_catalog.regprocedure::pg_catalog.text, a.grantee
        FROM pg_catalog.pg_proc p,
            pg_catalog.aclexplode(coalesce(p.proacl, pg_catalog.acldefault('f', p.proowner))) a
        WHERE p.oid OPERATOR(pg_catalog.=) ANY ('{vacuum_ext.rows_of, vacuum_ext.reset_history}'::pg_catalog.regproc[])
            AND a.grantee OPERATOR(pg_catalog.<>) p.proowner
    LOOP
        EXECUTE pg_catalog.format('REVOKE ALL ON %s %s FROM %s', granted.kind, granted.name,
            CASE WHEN granted.grantee OPERATOR(pg_catalog.=) 0 THEN 'PUBLIC'
            ELSE granted.grantee::pg_catalog.regrole::pg_catalog.text END);
    END LOOP;
END $$;

-- Plain SQL, so that it works on a standby that lacks the library. The join keeps it read-only.
CREATE VIEW vacuum_ext.history WITH (security_barrier) AS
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
GRANT SELECT ON vacuum_ext.history TO PUBLIC;
