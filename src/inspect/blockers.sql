-- Whatever holds the horizon, oldest first. $1 has what the views do not tell of processes, and
-- whether to list temporary tables.
-- A remedy runs on this server as it is, and its comment says where it has its effect. A name goes
-- into a comment as JSON, since a line break would end it.
WITH process AS (
    SELECT * FROM jsonb_to_recordset($1 -> 0) AS (pid int, is_ignored bool, temp_schema oid)
), activity AS (
    SELECT *, pid IN (SELECT pid FROM pg_stat_replication) AND datid IS NULL AS is_standby,
           CASE WHEN backend_xmin IS NULL OR age(backend_xid) > age(backend_xmin)
                THEN backend_xid ELSE backend_xmin END AS held,
           nullif(concat_ws(', ', 'role ' || usename, nullif(application_name, ''), state), '') AS who
    FROM pg_stat_activity
), on_standby (remedy) AS (
    VALUES ('SELECT * FROM vacuum_ext.blockers(); -- on the standby, to find the query to end there')
), this (server) AS (
    VALUES (CASE WHEN pg_is_in_recovery() THEN 'on this standby' ELSE 'on the primary' END)
), holder (kind, identifier, database, held, since, remedy, detail, writer, catalogs, tables) AS (
    -- Another database's snapshots hold only the shared catalogs, but its writers hold ours.
    SELECT CASE WHEN is_standby THEN 'standby' ELSE 'backend' END, pid::text, datname, held,
           CASE WHEN is_standby THEN backend_start ELSE xact_start END,
           CASE WHEN is_standby THEN (TABLE on_standby)
                ELSE format('SELECT pg_terminate_backend(%s); -- %s', pid, (TABLE this)) END,
           who, backend_xid, here, here
    FROM activity, LATERAL (
        SELECT CASE WHEN datname <> current_database() AND NOT pg_is_in_recovery()
                    THEN backend_xid ELSE held END) reach (here)
    WHERE held IS NOT NULL AND leader_pid IS NULL AND pid <> pg_backend_pid()
      AND pid NOT IN (SELECT pid FROM process WHERE is_ignored)
    UNION ALL
    SELECT 'prepared_transaction', gid, database, transaction, prepared,
           format('ROLLBACK PREPARED %L; -- or COMMIT PREPARED, on the primary in database %s',
                  gid, to_json(database)),
           'role ' || owner, transaction, transaction, transaction
    FROM pg_prepared_xacts
    UNION ALL
    SELECT 'replication_slot', slot_name, database, held,
           (to_jsonb(slot) ->> 'inactive_since')::timestamptz,
           CASE WHEN NOT active
                THEN format('SELECT pg_drop_replication_slot(%L); -- %s', slot_name, (TABLE this))
                WHEN slot_type = 'physical' THEN (TABLE on_standby)
                ELSE format('SELECT pg_terminate_backend(%s, 5000); SELECT pg_drop_replication_slot(%L); '
                            '-- %s, unless its consumer catches up', active_pid, slot_name, (TABLE this)) END,
           slot_type || CASE WHEN active THEN ', active' ELSE ', inactive' END, NULL, held, slot.xmin
    FROM pg_replication_slots slot, LATERAL (
        SELECT CASE WHEN slot.xmin IS NULL OR age(catalog_xmin) > age(slot.xmin)
                    THEN catalog_xmin ELSE slot.xmin END) oldest (held)
    WHERE held IS NOT NULL AND wal_status IS DISTINCT FROM 'lost'
    UNION ALL
    -- These hold back no cleanup, only the database's age. One row for each connection's oldest.
    (SELECT DISTINCT ON (relnamespace) 'temp_table', coalesce(pid::text, name), current_database(),
            relfrozenxid, backend_start,
            CASE WHEN pid IS NULL THEN format('DROP TABLE %s; -- in this database', name)
                 WHEN pid = pg_backend_pid() THEN 'DISCARD TEMP; -- in this connection'
                 ELSE format('SELECT pg_terminate_backend(%s); -- on the primary', pid) END,
            concat_ws(', ', 'table ' || name, who), NULL::xid, NULL::xid, NULL::xid
     FROM pg_class
     CROSS JOIN format('%s.%I', relnamespace::regnamespace, relname) name
     LEFT JOIN (process JOIN activity USING (pid)) ON temp_schema = relnamespace
     WHERE relpersistence = 't' AND relkind = 'r' AND relfrozenxid <> '0' AND NOT pg_is_in_recovery()
       AND ($1 -> 1)::bool
     ORDER BY relnamespace, age(relfrozenxid) DESC)
)
SELECT kind, identifier, database, greatest(age(held), 0) AS xid_age, since, remedy, detail,
       held::text::int8 AS shared, catalogs::text::int8, tables::text::int8
FROM holder
-- A writer comes before the snapshots that are old because of it.
ORDER BY age(held) DESC, (writer = held) IS TRUE DESC, since, identifier
