-- What a stopped rebuild leaves. The server's is an invalid twin of a valid index. Ours is known by
-- its name alone, since DDL may have made it valid or dropped its twin.
WITH index AS (
    SELECT indexrelid, indisvalid, indisunique, relispartition, relname,
        ROW(relam, indnkeyatts, indkey, indclass, indcollation, indoption,
            pg_get_expr(indexprs, indrelid), pg_get_expr(indpred, indrelid))::text AS definition
    FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid
    WHERE indrelid = ($1 ->> 0)::oid)
SELECT indexrelid::bigint AS index FROM index
WHERE NOT relispartition AND (
    relname ~ '_vacuum_ext_cc(new|old)[0-9]*$' AND NOT indisunique
    OR relname ~ '_cc(new|old)[0-9]*$' AND NOT indisvalid
        AND definition IN (SELECT definition FROM index WHERE indisvalid))
