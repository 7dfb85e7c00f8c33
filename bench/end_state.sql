-- What a vacuum left of table t, as the server and its contrib modules see it.
SELECT 'pages', relpages, relallvisible, all_visible
FROM pg_class, pg_visibility_map_summary('t') WHERE oid = 't'::regclass;

-- Otherwise core freezes some pages that we have no reason to read.
\if :freeze
    SELECT 'frozen pages', all_frozen FROM pg_visibility_map_summary('t');
\endif

\if :thorough
    SELECT 'rows, and whether pg_class is within 1%', total, abs(reltuples - total) <= total / 100
    FROM pg_class, (SELECT count(*) AS total FROM t) counted WHERE oid = 't'::regclass;
    SELECT 'free space by page', sum(hashint8(block << 32 | lower::int << 16 | upper))
    FROM generate_series(0, pg_relation_size('t') / 8192 - 1) block,
        page_header(get_raw_page('t', block));
    SELECT 'wrong map bits', count(*) FROM pg_check_visible('t');
    \if :freeze
        SELECT 'wrong frozen bits', count(*) FROM pg_check_frozen('t');
    \endif

    -- The table is all-visible, so an index-only scan also counts entries that point at nothing.
    SET enable_seqscan = off;
    SET enable_bitmapscan = off;
    SET enable_sort = off;
    SET jit = off;
    SELECT format('SELECT %L, count(*), bt_index_check(%s) FROM (SELECT FROM t WHERE %s ORDER BY %s) entries',
        indexrelid::regclass, indexrelid, coalesce(pg_get_expr(indpred, indrelid), 'true'),
        pg_get_indexdef(indexrelid, 1, true))
    FROM pg_index JOIN pg_class c ON c.oid = indexrelid JOIN pg_am m ON m.oid = relam
    WHERE indrelid = 't'::regclass AND amname = 'btree' ORDER BY indexrelid \gexec
\endif
