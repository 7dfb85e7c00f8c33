-- What a stopped rebuild leaves: an invalid twin of a valid index, unique or not, under its own name.
WITH index AS (
    SELECT indexrelid, indisvalid, relname,
        ROW(relam, indnkeyatts, indkey, indclass, indcollation, indoption,
            pg_get_expr(indexprs, indrelid), pg_get_expr(indpred, indrelid))::text AS definition
    FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid
    WHERE indrelid = ($1 ->> 0)::oid)
SELECT indexrelid::bigint AS index FROM index
WHERE NOT indisvalid AND relname ~ '_cc(new|old)[0-9]*$'
    AND definition IN (SELECT definition FROM index WHERE indisvalid)
