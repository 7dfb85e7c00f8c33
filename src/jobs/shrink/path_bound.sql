-- The functions of an index in which a name may mean something else under another search path.
SELECT p.oid::regproc::text AS function
FROM (
    SELECT refobjid FROM pg_depend
    WHERE (classid, objid, refclassid) = ('pg_class'::regclass, ($1 ->> 0)::oid, 'pg_proc'::regclass)
    UNION
    SELECT oprcode FROM pg_depend JOIN pg_operator ON oid = refobjid
    WHERE (classid, objid, refclassid) = ('pg_class'::regclass, ($1 ->> 0)::oid, 'pg_operator'::regclass)
    UNION
    SELECT amproc FROM pg_index JOIN pg_opclass c ON c.oid = ANY (indclass) JOIN pg_amproc ON amprocfamily = opcfamily
    WHERE indexrelid = ($1 ->> 0)::oid
) AS called (oid)
JOIN pg_proc p USING (oid) JOIN pg_language l ON l.oid = prolang
WHERE lanname NOT IN ('c', 'internal') AND pronamespace <> 'pg_catalog'::regnamespace
    AND NOT EXISTS (SELECT FROM unnest(proconfig) AS setting WHERE setting LIKE 'search\_path=%')
