-- What contrib's modules say about a table. Nothing here uses vacuum_ext.

CREATE EXTENSION amcheck;
CREATE EXTENSION pageinspect;
CREATE EXTENSION pg_freespacemap;
CREATE EXTENSION pg_visibility;
CREATE SCHEMA oracle;

CREATE FUNCTION oracle.pages(rel regclass, fork text = 'main') RETURNS bigint
RETURN pg_relation_size(rel, fork) / current_setting('block_size')::int;

CREATE FUNCTION oracle.raw_pages(rel regclass, fork text = 'main')
RETURNS TABLE (block bigint, page bytea) LANGUAGE sql AS $$
    SELECT b, get_raw_page(rel::text, fork, b) FROM generate_series(0, oracle.pages(rel, fork) - 1) b
$$;

-- The table or its leaf partitions, and their TOAST tables.
CREATE FUNCTION oracle.heaps(rel regclass) RETURNS SETOF regclass LANGUAGE sql AS $$
    SELECT heap::regclass FROM pg_class, unnest(ARRAY[oid, reltoastrelid]) heap
    WHERE oid = ANY (rel || ARRAY(SELECT relid FROM pg_partition_tree(rel)))
      AND relkind <> 'p' AND heap <> 0
$$;

CREATE FUNCTION oracle.heaps_and_indexes(rel regclass) RETURNS SETOF regclass LANGUAGE sql AS $$
    SELECT oracle.heaps(rel) UNION ALL
    SELECT indexrelid FROM pg_index WHERE indrelid IN (SELECT oracle.heaps(rel))
$$;

CREATE FUNCTION oracle.btrees(rel regclass) RETURNS SETOF pg_index LANGUAGE sql AS $$
    SELECT pg_index.* FROM pg_index JOIN pg_class ON oid = indexrelid
    WHERE indrelid IN (SELECT oracle.heaps(rel)) AND indisready
      AND relam = (SELECT oid FROM pg_am WHERE amname = 'btree')
$$;

-- Every line pointer. lp_flags: 0 unused, 1 tuple, 2 redirect, 3 dead.
CREATE FUNCTION oracle.items(rel regclass)
RETURNS TABLE (block bigint, lp smallint, lp_flags smallint, lp_off smallint,
               t_xmin xid, t_xmax xid, frozen bool, heap_only bool, multi bool)
LANGUAGE sql AS $$
    SELECT block, lp, lp_flags, lp_off, t_xmin, t_xmax,
           t_infomask & 768 = 768, t_infomask2 & 32768 <> 0, t_infomask & 4096 <> 0
    FROM oracle.raw_pages(rel), heap_page_items(page)
$$;

CREATE FUNCTION oracle.btree_pages(index regclass)
RETURNS TABLE (block bigint, type "char", next bigint, flags int) LANGUAGE sql AS $$
    WITH used AS MATERIALIZED (
        SELECT block FROM oracle.raw_pages(index), page_header(page) WHERE block > 0 AND upper > 0)
    SELECT block, type, btpo_next, btpo_flags FROM used, bt_page_stats(index::text, block)
$$;

-- Every heap TID in a B-tree's leaves, with the leaf that holds it.
CREATE FUNCTION oracle.btree_entries(index regclass)
RETURNS TABLE (leaf bigint, heap_tid tid, in_posting_list bool) LANGUAGE sql AS $$
    WITH leaves AS MATERIALIZED (SELECT * FROM oracle.btree_pages(index) WHERE type = 'l')
    SELECT block, unnest(coalesce(tids, ARRAY[htid])), tids IS NOT NULL
    FROM leaves, bt_page_items(get_raw_page(index::text, block))
    WHERE next = 0 OR itemoffset > 1
$$;

CREATE FUNCTION oracle.heap_damage(heap regclass) RETURNS SETOF text LANGUAGE sql AS $$
    SELECT format('(%s,%s): %s', blkno, offnum, msg) FROM verify_heapam(heap, check_toast => true)
    UNION ALL
    SELECT t_ctid || ' is not all-visible' FROM pg_check_visible(heap)
    UNION ALL
    SELECT t_ctid || ' is not frozen' FROM pg_check_frozen(heap)
    UNION ALL
    SELECT format('block %s: the map bits and the page disagree', blkno) FROM pg_visibility(heap)
    WHERE all_visible AND NOT pd_all_visible OR all_frozen AND NOT all_visible
$$;

CREATE FUNCTION oracle.btree_damage(heap regclass, index regclass, valid bool)
RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
        SELECT heap_tid || ' dangles' FROM (
            SELECT heap_tid FROM oracle.btree_entries(index)
            EXCEPT ALL
            SELECT format('(%s,%s)', block, lp)::tid FROM oracle.items(heap)
            WHERE lp_flags <> 0 AND heap_only IS NOT TRUE) dangling;
    BEGIN
        IF valid AND pg_is_in_recovery() THEN
            PERFORM bt_index_check(index, heapallindexed => true);
        ELSIF valid THEN
            PERFORM bt_index_parent_check(index, heapallindexed => true);
        END IF;
    EXCEPTION WHEN index_corrupted OR data_corrupted THEN
        RETURN NEXT SQLERRM;
    END;
END $$;

-- Asks each index on a plain column for a few of its values, and compares with a sequential scan.
CREATE FUNCTION oracle.wrong_answers(rel regclass) RETURNS SETOF text LANGUAGE plpgsql
SET enable_seqscan = on SET enable_indexscan = on SET enable_bitmapscan = on AS $$
DECLARE
    probe record;
    query text;
    answer text;
    answers text[];
    sequential bool;
    -- A plain scan marks dead entries. When an insert removes those from a GiST leaf, replay sets
    -- a flag that the insert does not, and `wal_consistency_checking` fails with no vacuum at all.
    spares_gist bool := current_setting('wal_consistency_checking') <> '' AND NOT pg_is_in_recovery();
BEGIN
    FOR probe IN
        SELECT DISTINCT ON (indexrelid, oprname = '>=')
               indexrelid::regclass AS index, indrelid::regclass AS heap, attname, oprname,
               spares_gist AND amname = 'gist' AS bitmap_only
        FROM pg_index
        JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
        JOIN pg_opclass class ON class.oid = indclass[0]
        JOIN pg_am ON pg_am.oid = opcmethod
        JOIN pg_amop ON (amopfamily, amoplefttype, amoprighttype) = (opcfamily, opcintype, opcintype)
        JOIN pg_operator operator ON operator.oid = amopopr
        JOIN unnest('{>=,=,~=,@>}'::name[]) WITH ORDINALITY wanted (oprname, rank) USING (oprname)
        WHERE indrelid IN (SELECT oracle.heaps(rel)) AND indisvalid AND indpred IS NULL
        ORDER BY indexrelid, oprname = '>=', rank
    LOOP
        SET LOCAL enable_seqscan = on;
        EXECUTE format(
            $q$ SELECT string_agg(format('SELECT ctid FROM ONLY %%s WHERE %%I %%s %%L', $1, $2, $3, v),
                                  ' UNION ALL ')
                FROM (SELECT %I FROM ONLY %s LIMIT $4) sample (v) $q$, probe.attname, probe.heap)
        INTO query
        USING probe.heap, probe.attname, probe.oprname, CASE probe.oprname WHEN '>=' THEN 1 ELSE 8 END;
        CONTINUE WHEN query IS NULL;
        answers := '{}';
        FOREACH sequential IN ARRAY ARRAY[true, false] LOOP
            PERFORM set_config('enable_seqscan', sequential::text, true),
                    set_config('enable_indexscan', (NOT sequential AND NOT probe.bitmap_only)::text, true),
                    set_config('enable_bitmapscan', (NOT sequential AND probe.oprname <> '>=')::text, true);
            EXECUTE format('SELECT (count(*), sum(hashtid(ctid)))::text FROM (%s) found', query)
            INTO answer;
            answers := answers || answer;
        END LOOP;
        IF answers[1] <> answers[2] THEN
            RETURN NEXT format('%s finds %s, a sequential scan %s', probe.index, answers[2], answers[1]);
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION oracle.damage(rel regclass) RETURNS SETOF text LANGUAGE sql
SET client_min_messages = warning AS $$
    SELECT heap || ': ' || oracle.heap_damage(heap) FROM oracle.heaps(rel) heap
    UNION ALL
    SELECT indexrelid::regclass || ': ' || oracle.btree_damage(indrelid, indexrelid, indisvalid)
    FROM oracle.btrees(rel)
$$;

-- Moves every row to a new line pointer, which takes free ones first.
CREATE PROCEDURE oracle.refill(rel regclass) LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT relkind IN ('r', 'p') FROM pg_class WHERE oid = rel) THEN
        EXECUTE format('WITH gone AS (DELETE FROM %s RETURNING *) INSERT INTO %1$s TABLE gone', rel);
    END IF;
END $$;

-- All that a vacuum decides, for comparing twins.
CREATE FUNCTION oracle.state(rel regclass) RETURNS TABLE (aspect text, place text, value text)
LANGUAGE sql AS $$
    SELECT key, heap || ' block ' || block, value
    FROM oracle.heaps(rel) heap, LATERAL (
        SELECT block, jsonb_build_object(
            'line pointers', string_agg(
                CASE lp_flags WHEN 0 THEN '.' WHEN 1 THEN 'n' WHEN 2 THEN '>' || lp_off ELSE 'D' END,
                '' ORDER BY lp),
            'freezing', string_agg(concat(
                CASE WHEN frozen THEN 'F' ELSE '-' END,
                CASE WHEN multi THEN 'm' ELSE nullif(t_xmax::text, '0') END), '' ORDER BY lp))
        FROM oracle.items(heap) GROUP BY block
        UNION ALL
        SELECT blkno, to_jsonb(bits) - 'blkno' || jsonb_build_object('free', pg_freespace(heap, blkno))
        FROM pg_visibility(heap) bits) page (block, facts), jsonb_each_text(facts)
    UNION ALL
    SELECT 'page types', indexrelid::regclass::text, string_agg(type::text, '' ORDER BY block)
    FROM oracle.btrees(rel), oracle.btree_pages(indexrelid) GROUP BY indexrelid
    UNION ALL
    SELECT key, relation::text, value
    FROM oracle.heaps_and_indexes(rel) relation
    JOIN pg_class class ON class.oid = relation
    LEFT JOIN pg_stat_all_tables statistics ON relid = relation,
    jsonb_each_text(to_jsonb(class) || coalesce(to_jsonb(statistics), '{}')
                    || jsonb_build_object('size', oracle.pages(relation)))
    WHERE value IS NOT NULL AND key IN (
        'size', 'relpages', 'reltuples', 'relallvisible', 'relallfrozen', 'relhasindex', 'relfrozenxid',
        'relminmxid', 'n_live_tup', 'n_dead_tup', 'n_ins_since_vacuum', 'vacuum_count', 'analyze_count')
$$;

CREATE FUNCTION oracle.fingerprint(rel regclass) RETURNS text LANGUAGE sql AS $$
    SELECT md5(string_agg(md5(page), '' ORDER BY relation, fork, block))
    FROM oracle.heaps_and_indexes(rel) relation, unnest('{main,vm}'::text[]) fork,
         oracle.raw_pages(relation, fork)
$$;

-- What the application meets: the planner's estimate, the true rows, and the buffers that were read.
CREATE FUNCTION oracle.cost(query text, OUT estimate bigint, OUT rows bigint, OUT buffers bigint)
LANGUAGE plpgsql AS $$
DECLARE
    plan jsonb;
BEGIN
    EXECUTE 'EXPLAIN (ANALYZE, BUFFERS, TIMING off, FORMAT json) ' || query INTO plan;
    plan := plan #> '{0,Plan}';
    estimate := plan -> 'Plan Rows';
    rows := (plan -> 'Actual Rows')::numeric;
    buffers := (plan -> 'Shared Hit Blocks')::bigint + (plan -> 'Shared Read Blocks')::bigint;
END $$;

CREATE PROCEDURE oracle.burn_xids(count int) LANGUAGE plpgsql AS $$
DECLARE
    burnt xid8;
BEGIN
    FOR i IN 1..count LOOP
        burnt := pg_current_xact_id();
        COMMIT;
    END LOOP;
END $$;
