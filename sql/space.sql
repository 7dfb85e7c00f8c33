CREATE TYPE vacuum_ext.relation_bloat AS (
    relation regclass,
    kind text,
    parent regclass,
    bytes bigint,
    needed_bytes bigint,
    wasted_bytes bigint,
    wasted_percent double precision,
    remedy text
);
COMMENT ON TYPE vacuum_ext.relation_bloat IS 'How much larger than necessary a heap or an index is.';

CREATE FUNCTION vacuum_ext.bloat(
    rel regclass DEFAULT NULL,
    sample_pages integer DEFAULT 3000,
    seed bigint DEFAULT NULL
) RETURNS SETOF vacuum_ext.relation_bloat
LANGUAGE c VOLATILE PARALLEL RESTRICTED
AS 'MODULE_PATHNAME', 'vacuum_ext_bloat';
COMMENT ON FUNCTION vacuum_ext.bloat IS
    'Estimates the waste in a table and its indexes, or in the whole database, with a remedy.';
