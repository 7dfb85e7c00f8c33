-- Four indexes, of which the updates change one.
CREATE TABLE t (aid int, bid int, abalance int, filler char(:width)) WITH (fillfactor = :fillfactor);
INSERT INTO t SELECT g, g / 100000, 0, '' FROM generate_series(1, :rows) g;
ALTER TABLE t ADD PRIMARY KEY (aid);
CREATE UNIQUE INDEX t_covering ON t (aid) INCLUDE (filler);
CREATE INDEX t_branch ON t (bid, aid);
CREATE INDEX t_balance ON t (abalance);
VACUUM FREEZE t;

-- One round: as many updates as a tenth of the rows, in short transactions.
CREATE PROCEDURE churn(accounts int) LANGUAGE plpgsql AS $$
DECLARE
    account int;
BEGIN
    FOR i IN 1..accounts / 10 LOOP
        account := 1 + floor(random() * accounts);
        UPDATE t SET abalance = abalance + (random() * 10000)::int - 5000 WHERE aid = account;
        IF i % 20 = 0 THEN
            COMMIT;
        END IF;
    END LOOP;
END $$;
