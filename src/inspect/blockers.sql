-- Whatever holds the horizon, oldest first. $1 has what the views do not tell of processes, the
-- temporary tables to list, and when each slot was last saved.
-- A remedy runs on this server as it is, and its comment says where it has its effect. A name goes
-- into a comment as JSON, since a line break would end it. Process IDs are reused, so a remedy that
-- ends a process finds it again by more than that.
WITH process AS (
    SELECT * FROM jsonb_to_recordset($1 -> 0) AS (pid int, is_ignored bool, database oid, temp_schema oid)
), activity AS (
    SELECT *, pid IN (SELECT pid FROM pg_stat_replication) AND datid IS NULL AS is_standby,
           CASE WHEN backend_xmin IS NULL OR age(backend_xid) > age(backend_xmin)
                THEN backend_xid ELSE backend_xmin END AS held,
           nullif(concat_ws(', ', 'role ' || usename, nullif(application_name, ''), state), '') AS who,
           concat('SELECT pg_catalog.pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid = ', pid,
                  ' AND backend_start = ' || quote_literal(to_json(backend_start) #>> '{}')) AS ending
    FROM pg_stat_activity
), on_standby (remedy) AS (
    VALUES ('SELECT * FROM vacuum_ext.blockers(); -- on the standby, to find the query to end there')
), this (server) AS (
    VALUES (CASE WHEN pg_is_in_recovery() THEN 'on this standby' ELSE 'on the primary' END)
), holder (kind, identifier, database, held, since, remedy, detail, writer, catalogs, tables, own, other) AS (
    -- Another database's snapshots hold only the shared catalogs, but its writers hold ours.
    SELECT CASE WHEN is_standby THEN 'standby' ELSE 'backend' END, pid::text, datname, held,
           CASE WHEN is_standby THEN backend_start ELSE xact_start END,
           CASE WHEN is_standby THEN (TABLE on_standby)
                ELSE format('%s AND %L IN (backend_xid, backend_xmin); -- %s', ending, held, (TABLE this)) END,
           who, backend_xid, here, here, held, CASE WHEN is_standby THEN held ELSE backend_xid END
    FROM activity, LATERAL (
        SELECT CASE WHEN datname <> current_database() AND NOT pg_is_in_recovery()
                    THEN backend_xid ELSE held END) reach (here)
    WHERE held IS NOT NULL AND leader_pid IS NULL AND pid <> pg_backend_pid()
      AND pid NOT IN (SELECT pid FROM process WHERE is_ignored)
      -- An idle standby reports the next XID.
      AND (NOT is_standby OR age(held) > 0)
    UNION ALL
    SELECT 'prepared_transaction', gid, database, transaction, prepared,
           format('ROLLBACK PREPARED %L; -- or COMMIT PREPARED, on the primary in database %s',
                  gid, to_json(database)),
           'role ' || owner, transaction, transaction, transaction, transaction, transaction
    FROM pg_prepared_xacts
    UNION ALL
    SELECT 'replication_slot', slot_name, database, held,
           CASE WHEN NOT active OR (slot_type = 'logical' AND age(held) > 0) THEN least(
               (to_jsonb(slot) ->> 'inactive_since')::timestamptz,
               to_timestamp(($1 -> 2 ->> slot_name::text)::float8)) END,
           CASE WHEN NOT active
                THEN format('SELECT pg_catalog.pg_drop_replication_slot(%L); -- %s', slot_name, (TABLE this))
                WHEN slot_type = 'physical' THEN (TABLE on_standby)
                ELSE format('SELECT pg_catalog.pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots '
                            'WHERE slot_name = %1$L; SELECT pg_catalog.pg_drop_replication_slot(%1$L); '
                            '-- %2$s, unless its consumer catches up', slot_name, (TABLE this)) END,
           slot_type || CASE WHEN active THEN ', active' ELSE ', inactive' END, NULL, held,
           slot.xmin, slot.xmin, slot.xmin
    FROM pg_replication_slots slot, LATERAL (
        SELECT CASE WHEN slot.xmin IS NULL OR age(catalog_xmin) > age(slot.xmin)
                    THEN catalog_xmin ELSE slot.xmin END) oldest (held)
    WHERE held IS NOT NULL AND wal_status IS DISTINCT FROM 'lost'
      AND (NOT active OR slot_type = 'logical' OR age(held) > 0)
    UNION ALL
    -- These hold back no cleanup, only their database's age.
    SELECT 'temp_table', coalesce(pid::text, name), d.datname, frozen, backend_start,
           CASE WHEN pid IS NULL AND d.datname = current_database()
                THEN format('DROP TABLE %s; -- in database %s', name, to_json(d.datname))
                -- Here that name may be another table's.
                WHEN pid IS NULL
                THEN format('-- in database %s: DROP TABLE %s;', to_json(d.datname), translate(name, E'\n\r', '??'))
                WHEN pid = pg_backend_pid() THEN 'DISCARD TEMP; -- in this connection'
                WHEN backend_start IS NULL THEN 'SELECT * FROM vacuum_ext.blockers(); -- as a member of pg_monitor'
                ELSE ending || '; -- on the primary' END,
           concat_ws(', ', 'table ' || name, who), NULL, NULL, NULL, NULL, NULL
    FROM jsonb_to_recordset($1 -> 1) AS temporary (datid oid, schema oid, name text, frozen xid)
    JOIN pg_database d ON d.oid = temporary.datid
    LEFT JOIN (process JOIN activity USING (pid)) ON (process.database, temp_schema) = (d.oid, schema)
)
SELECT kind, identifier, database, greatest(age(held), 0) AS xid_age, since, remedy, detail,
       held::text::int8 AS shared, catalogs::text::int8, tables::text::int8,
       greatest(age(own), 0) AS own_age, greatest(age(other), 0) AS other_age
FROM holder
-- A writer comes before the snapshots that are old because of it.
ORDER BY age(held) DESC, (writer = held) IS TRUE DESC, since, identifier
