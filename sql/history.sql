-- The library writes these directly. None is marked for dumping: saved state describes this
-- cluster's files, and a private table in a dump would make an ordinary role's pg_dump fail.
-- Each is keyed by a relation and a number that counts up for it. Neither is ever truncated,
-- because a vacuum does not wait for their locks. The constraints, which the library passes by,
-- keep out pg_write_all_data: no privilege binds that role.

CREATE SEQUENCE vacuum_ext.run_id;
COMMENT ON SEQUENCE vacuum_ext.run_id IS 'Private: numbers the runs in vacuum_ext.history.';

CREATE TABLE vacuum_ext.saved_state (
    relid oid,
    number bigint,
    run_id bigint,
    state jsonb,
    PRIMARY KEY (relid, number, run_id),
    CONSTRAINT superuser_only CHECK (pg_catalog.current_setting('is_superuser')::boolean)
) USING heap WITH (vacuum_truncate = false);
COMMENT ON TABLE vacuum_ext.saved_state IS
    'Private: what the last run on each heap left for the next. It is safe to empty.';

CREATE TABLE vacuum_ext.saved_history (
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
    PRIMARY KEY (relid, number, run_id),
    CONSTRAINT superuser_only CHECK (pg_catalog.current_setting('is_superuser')::boolean)
) USING heap WITH (vacuum_truncate = false);
COMMENT ON TABLE vacuum_ext.saved_history IS
    'Private: the rows behind vacuum_ext.history. It is safe to empty.';

-- ALTER DEFAULT PRIVILEGES must not open them: forged state could advance a relfrozenxid.
DO $$
DECLARE
    granted record;
BEGIN
    FOR granted IN
        SELECT DISTINCT c.oid::pg_catalog.regclass AS relation, a.grantee
        FROM pg_catalog.pg_class c, pg_catalog.aclexplode(c.relacl) a
        WHERE c.oid OPERATOR(pg_catalog.=) ANY (
            '{vacuum_ext.run_id, vacuum_ext.saved_state, vacuum_ext.saved_history}'::pg_catalog.regclass[])
            AND a.grantee OPERATOR(pg_catalog.<>) c.relowner
    LOOP
        EXECUTE pg_catalog.format('REVOKE ALL ON %s FROM %s', granted.relation,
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
    CASE WHEN pg_catalog.pg_has_role(c.relowner, 'USAGE')
        OR pg_catalog.current_setting('is_superuser')::boolean THEN h.error END AS error,
    h.relid
FROM vacuum_ext.saved_history h
LEFT JOIN pg_catalog.pg_class c ON c.oid OPERATOR(pg_catalog.=) h.right_on
WHERE pg_catalog.pg_has_role('pg_stat_scan_tables', 'USAGE')
    OR (pg_catalog.pg_has_role('pg_database_owner', 'USAGE') AND c.relisshared IS NOT TRUE)
    OR CASE WHEN pg_catalog.current_setting('server_version_num')::integer OPERATOR(pg_catalog.<) 170000
        THEN pg_catalog.pg_has_role(c.relowner, 'USAGE')
        ELSE pg_catalog.has_table_privilege(c.oid, 'MAINTAIN') END;
COMMENT ON VIEW vacuum_ext.history IS
    'The last 100 runs on each heap that you may inspect, under the names that they had then.';
GRANT SELECT ON vacuum_ext.history TO PUBLIC;
