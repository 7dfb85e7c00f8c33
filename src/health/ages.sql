-- The checks xid_age, mxid_age, multixact_members and horizon. $1 is the Horizons of mod.rs.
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
    -- Of those that are past it, a user's comes first. Only that one is named, which is costly.
    SELECT check_name, oldest.oid::regclass::text AS name, oldest.*
    FROM counter, LATERAL (
        SELECT oid, relpersistence = 't' AS is_temporary, relam = 2 AS is_heap, oid < 16384 AS is_catalog,
               age, own_forced
        FROM pg_class, LATERAL (SELECT
            CASE check_name WHEN 'xid_age' THEN age(relfrozenxid) ELSE mxid_age(relminmxid) END,
            CASE WHEN reloptions IS NULL THEN forced ELSE least(forced, (
                SELECT option_value::numeric::int8 FROM pg_options_to_table(reloptions)
                WHERE option_name = own_option AND option_value ~ '^ *[0-9]+(e[0-9])? *$')) END,
            oid >= 16384 AND relkind <> 't' AND relnamespace <> (SELECT to_regnamespace('vacuum_ext'))
            OFFSET 0) AS its (age, own_forced, is_users)
        WHERE relkind IN ('r', 'm', 't') AND relfrozenxid <> '0' AND relminmxid <> '0'
        ORDER BY age > failsafe DESC, age > own_forced AND is_users DESC,
                 age::float8 / greatest(own_forced, 1) DESC, is_users AND age > 0 DESC, oid LIMIT 1) oldest
), span (check_name, seconds, used) AS (
    SELECT check_name, seconds, CASE check_name WHEN 'xid_age' THEN xids ELSE mxids END
    FROM counter, (
        SELECT * FROM jsonb_to_recordset($1 -> 'spans') AS (seconds float8, xids int8, mxids int8)
        UNION ALL
        SELECT extract(epoch FROM clock_timestamp() - checkpoint_time),
               age(split_part(next_xid, ':', 2)::xid), mxid_age(next_multixact_id)
        FROM pg_control_checkpoint()) spans
    WHERE seconds >= 1
), pace AS MATERIALIZED (
    -- Over about a day, since most servers are busier at some hours.
    SELECT DISTINCT ON (check_name) check_name, greatest(used, 0) / seconds AS per_second,
           min(used) FILTER (WHERE seconds > 3600) OVER (PARTITION BY check_name) AS used_in_an_hour
    FROM span ORDER BY check_name, abs(ln(seconds / 86400))
), holder AS (
    -- A standby's time is that of its connection, and a temporary table holds only its own age.
    SELECT h.*, kind || ' ' || identifier AS name, forced, xid_age >= forced AS keeps_unfrozen,
           kind = 'standby' OR detail = 'physical, active' AS is_feedback,
           coalesce(kind NOT IN ('standby', 'temp_table') AND since < now() - interval '1 day' AND xid_age > 0
               -- A consumer that keeps up has no cause to move its slot while the server is idle.
               AND (detail IS DISTINCT FROM 'logical, active' OR EXISTS (
                   SELECT FROM span WHERE check_name = 'xid_age' AND seconds > 600 AND used + 1000 < xid_age)),
               false) AS is_stale
    FROM jsonb_to_recordset($1 -> 'holders') AS h (kind text, identifier text, database text, xid_age int8,
            own_age int8, other_age int8, since timestamptz, remedy text, detail text),
        LATERAL (SELECT least(($1 ->> 'table_age')::int8, own_forced)
                 FROM oldest_table WHERE check_name = 'xid_age') AS its (forced)
), aged (check_name, database, subject, age, database_age, forced, kind, remedy) AS (
    SELECT check_name, datname, coalesce(t.name, datname), coalesce(t.age, its.age), greatest(t.age, its.age),
           coalesce(own_forced, forced),
           CASE WHEN is_temporary THEN 'temporary' WHEN NOT is_catalog THEN 'table'
                WHEN NOT datallowconn THEN 'closed' ELSE 'all' END,
           CASE WHEN is_temporary THEN 'SELECT * FROM vacuum_ext.blockers(); -- names its connection'
                WHEN NOT is_heap THEN format('VACUUM (FREEZE) %s;', t.name)
                WHEN NOT is_catalog AND t.age > own_forced AND NOT EXISTS (
                    SELECT FROM pg_class c WHERE relkind IN ('r', 'm') AND c.oid <> t.oid AND relfrozenxid <> '0'
                      AND CASE check_name WHEN 'xid_age' THEN age(relfrozenxid) ELSE mxid_age(relminmxid) END > forced)
                THEN format('CALL vacuum_ext.run(%L, "freeze" => true);', t.name)
                WHEN t.name IS NOT NULL THEN 'CALL vacuum_ext.maintain();'
                WHEN datallowconn THEN format('CALL vacuum_ext.maintain(databases => ARRAY[%L]);',
                                              '"' || replace(datname, '"', '""') || '"')
                ELSE '/* Only autovacuum can work in it. See that one of its workers is free. */' END
    FROM counter CROSS JOIN pg_database
    CROSS JOIN LATERAL (SELECT CASE check_name WHEN 'xid_age' THEN age(datfrozenxid) ELSE mxid_age(datminmxid) END)
        AS its (age)
    LEFT JOIN (SELECT *, current_database() AS datname FROM oldest_table) t USING (check_name, datname)
    WHERE datconnlimit <> -2
)
-- Nothing but a forced autovacuum ever comes to a closed database, so that is given some time.
SELECT (age > aged.forced AND (aged.kind <> 'closed' OR held.name IS NOT NULL OR age > aged.forced * 1.05
            OR age - used_in_an_hour > aged.forced) IS TRUE)::int + (age > failsafe)::int AS level,
       check_name, database, subject, age::float8 AS value,
       CASE WHEN age > failsafe THEN failsafe ELSE aged.forced END::float8 AS threshold,
       concat(format('It is %s %s old, past the age of %s.', age, ids,
                     CASE WHEN age > failsafe THEN 'the wraparound failsafe' ELSE 'a forced vacuum' END),
              ' No vacuum can change that while ' || held.name || ' holds it back.') AS problem,
       coalesce(held.remedy, aged.remedy) AS remedy,
       -- The server refuses IDs from three million before the wraparound.
       CASE WHEN per_second > 0 THEN justify_hours(make_interval(secs => round(least(
           greatest(2147483647 - 3000000 - database_age, 0) / per_second, 36500 * 86400.0)))) END AS time_left
FROM aged JOIN counter USING (check_name) LEFT JOIN pace USING (check_name)
-- The shared catalogs count toward the age of every database.
LEFT JOIN LATERAL (
    SELECT name, remedy FROM holder h WHERE check_name = 'xid_age' AND aged.forced <= CASE
        WHEN h.kind = 'temp_table' THEN xid_age * (h.database = aged.database AND aged.kind <> 'table')::int
        WHEN aged.kind = 'temporary' THEN 0
        WHEN aged.kind <> 'table' THEN xid_age
        WHEN h.database = aged.database THEN own_age ELSE other_age END
    LIMIT 1) held ON true
UNION ALL
SELECT coalesce((percent > 50)::int + (percent > 75)::int, 0), 'multixact_members', NULL, 'cluster',
       percent, CASE WHEN percent > 75 THEN 75 ELSE 50 END,
       format('%s%% of the space for multixact members is used.', percent),
       'CALL vacuum_ext.maintain(databases => ''{*}'');', NULL
FROM round(($1 ->> 'members_used')::numeric * 100, 2) AS percent
UNION ALL
-- A standby is always a little behind, so it is named only when that does harm.
(SELECT coalesce((keeps_unfrozen OR is_stale)::int, 0), 'horizon', database, coalesce(name, 'nobody'),
        coalesce(xid_age, 0), coalesce(forced, ($1 ->> 'table_age')::int8),
        CASE WHEN keeps_unfrozen THEN 'It keeps tables from being frozen.'
             ELSE 'It has held back cleanup for over a day.' END, remedy, NULL
 FROM (SELECT) always LEFT JOIN holder ON keeps_unfrozen OR is_feedback IS NOT TRUE
 ORDER BY 1 DESC, xid_age DESC LIMIT 1)
