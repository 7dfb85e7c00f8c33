-- A line for each fact about the extension's objects, spelt the same by every server version.
-- A kind of object that has no branch here still gets its name, comment and privileges.
WITH members AS (
    SELECT classid, objid, kind.type || ' ' || kind.identity AS name
    FROM pg_depend, pg_identify_object(classid, objid, 0) kind
    WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'vacuum_ext')
      -- Only test builds have this schema.
      AND 'tests' NOT IN (coalesce(kind.schema, ''), kind.identity)
      -- From 17 on, the row types and array types that come with an object are members too.
      AND NOT EXISTS (SELECT FROM pg_depend made WHERE made.deptype = 'i'
                      AND (made.classid, made.objid) = (pg_depend.classid, pg_depend.objid))
), routines AS (
    SELECT members.name, pg_proc.* FROM members JOIN pg_proc ON (classid, objid) = (tableoid, oid)
), relations AS (
    SELECT members.name, pg_class.* FROM members
    JOIN pg_class ON (classid, objid) IN ((tableoid, oid), ('pg_type'::regclass, reltype))
), grants (name, acl, owner) AS (
    SELECT name, coalesce(proacl, acldefault('f', proowner)), proowner FROM routines
    UNION ALL
    SELECT name, relacl, relowner FROM relations
    UNION ALL
    SELECT name || ' column ' || attname, attacl, relowner FROM relations JOIN pg_attribute ON attrelid = oid
    UNION ALL
    SELECT 'schema ' || nspname, nspacl, nspowner FROM pg_namespace WHERE nspname = 'vacuum_ext'
), facts (name, place, fact) AS (
    SELECT name, 0, 'comment ' || coalesce(description, 'is missing')
    FROM members LEFT JOIN pg_description ON (classoid, objoid, objsubid) = (classid, objid, 0)
    UNION ALL
    SELECT name, 1, format('grant %s to %s', privilege_type,
                           CASE grantee WHEN 0 THEN 'public' ELSE grantee::regrole::text END)
    FROM grants, aclexplode(acl) WHERE grantee <> owner
    UNION ALL
    SELECT name, 2, substring(pg_get_functiondef(oid) FROM '\(.*') FROM routines
    UNION ALL
    SELECT name, 2, concat_ws(' ', 'persistence', relpersistence, reloptions,
        CASE WHEN relrowsecurity THEN 'row security' END,
        (SELECT 'dumped' FROM pg_extension WHERE relations.oid = ANY (extconfig)))
    FROM relations WHERE relkind <> 'c'
    UNION ALL
    -- Before 16, a column of a view's only relation is qualified. Other columns keep their names.
    SELECT name, 3, regexp_replace(pg_get_viewdef(oid), '\m\w+\.(?=[\w"]+)(?!\w+\()',
        CASE WHEN pg_get_viewdef(oid) ~ 'JOIN' THEN '\&' ELSE '' END, 'g')
    FROM relations WHERE relkind IN ('v', 'm')
    UNION ALL
    SELECT name, 3, pg_get_indexdef(indexrelid) FROM relations JOIN pg_index ON indrelid = oid
    UNION ALL
    -- From 18 on, NOT NULL is a constraint too.
    SELECT name, 3, pg_get_constraintdef(pg_constraint.oid)
    FROM relations JOIN pg_constraint ON conrelid = relations.oid AND contype <> 'n'
    UNION ALL
    SELECT name, 3, pg_get_triggerdef(pg_trigger.oid)
    FROM relations JOIN pg_trigger ON tgrelid = relations.oid AND NOT tgisinternal
    UNION ALL
    SELECT name, 3, (seqtypid::regtype, seqstart, seqincrement, seqmin, seqmax, seqcache, seqcycle)::text
    FROM relations JOIN pg_sequence ON seqrelid = oid
    UNION ALL
    SELECT name, 3 + attnum, concat_ws(' ', 'column', attname, format_type(atttypid, atttypmod),
        CASE WHEN attnotnull THEN 'not null' END, 'default ' || pg_get_expr(adbin, adrelid),
        '-- ' || col_description(attrelid, attnum))
    FROM relations JOIN pg_attribute ON attrelid = relations.oid AND attnum > 0 AND NOT attisdropped
    LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE relkind <> 'S'
)
SELECT name || string_agg(E'\n    ' || btrim(regexp_replace(fact, '\s+', ' ', 'g')), '' ORDER BY place, fact)
FROM (SELECT DISTINCT * FROM facts) facts GROUP BY name ORDER BY name COLLATE "C"
