-- The updaters in the multixacts on a table's pages that are older than its relfrozenxid. Unlike
-- verify_heapam, it looks at dead and hinted tuples too, as a vacuum that freezes does.
-- Lockers may be older: no vacuum, core's included, asks for the members of a lock that has ended.
CREATE FUNCTION oracle.old_updaters(rel regclass) RETURNS SETOF text LANGUAGE sql AS $$
    WITH marked AS MATERIALIZED (SELECT * FROM oracle.items(rel) WHERE multi)
    SELECT format('%s: (%s,%s) has multixact %s, whose updater %s precedes relfrozenxid %s',
                  rel, block, lp, t_xmax, member.xid, relfrozenxid)
    FROM marked, pg_get_multixact_members(t_xmax) member, pg_class
    WHERE oid = rel AND mode IN ('nokeyupd', 'upd') AND age(member.xid) > age(relfrozenxid)
$$;
