-- What the publisher and the subscriber both have. Nothing here uses vacuum_ext.

-- With no index, the apply worker compares each row with the one it looks for, first in this type.
-- While somebody holds advisory lock 1 that is slow, so the search is as long as in a large table.
CREATE TYPE ballast AS ENUM ('ballast');
CREATE FUNCTION compare_slowly(ballast, ballast) RETURNS bool LANGUAGE plpgsql AS $$
BEGIN
    IF NOT pg_try_advisory_xact_lock_shared(1) THEN
        PERFORM pg_sleep(0.001);
    END IF;
    RETURN true;
END $$;
CREATE OPERATOR = (FUNCTION = compare_slowly, LEFTARG = ballast, RIGHTARG = ballast);
CREATE OPERATOR CLASS ballast_ops DEFAULT FOR TYPE ballast USING btree AS OPERATOR 3 =;

-- The key is wide, so that a few rows bloat its index.
CREATE TABLE by_key (
    ballast ballast DEFAULT 'ballast',
    id serial,
    key text DEFAULT rpad(md5(random()::text), 800),
    version int DEFAULT 0
);
CREATE TABLE by_whole_row (LIKE by_key INCLUDING DEFAULTS);
ALTER TABLE by_key ADD PRIMARY KEY (key);

-- Each transaction of the publisher counts itself here, which tells how far the subscriber is.
CREATE TABLE beat (id int PRIMARY KEY, count bigint);
