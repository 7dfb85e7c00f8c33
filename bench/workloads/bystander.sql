-- The mean milliseconds for a page of `other` that is in no cache, for as long as a vacuum runs.
CREATE FUNCTION pg_temp.read_beside_vacuum() RETURNS numeric LANGUAGE plpgsql AS $$
DECLARE
    reads int := 0;
    spent interval := '0';
    started timestamptz;
BEGIN
    WHILE reads < 30000 LOOP
        PERFORM pg_stat_clear_snapshot();
        IF EXISTS (SELECT FROM pg_stat_progress_vacuum) THEN
            started := clock_timestamp();
            PERFORM FROM other WHERE ctid = format('(%s,1)', reads * 7919 % 30000)::tid;
            spent := spent + (clock_timestamp() - started);
            reads := reads + 1;
        ELSIF reads > 0 THEN
            EXIT;
        END IF;
        PERFORM pg_sleep(0.002);
    END LOOP;
    RETURN extract(epoch FROM spent) * 1000 / reads;
END $$;
SELECT pg_temp.read_beside_vacuum();
