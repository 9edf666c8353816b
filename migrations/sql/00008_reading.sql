-- +goose Up

-- Waits until one of the sequences has handed out another position than its element
-- of seen, and returns those that have. After the timeout it returns none. An idle
-- relay waits here: a look at a sequence every nap costs far less than a query, and
-- unlike NOTIFY it costs the writers nothing. One call can watch every outbox of a
-- database. The caller needs SELECT or USAGE on each sequence.
--
-- A sequence moves before its transaction commits, so the caller must then poll
-- for the event. The call holds a snapshot, and a pooler's connection, so keep the
-- timeout short. It is cut to half of any statement_timeout.
-- +goose StatementBegin
CREATE FUNCTION {schema}.outbox_await_position(sequences regclass[], seen bigint[], nap interval, timeout interval)
RETURNS regclass[] LANGUAGE plpgsql STRICT AS $$
DECLARE
    -- The naps are counted besides the deadline, since the clock can be set back.
    remaining interval := least(timeout, nullif(current_setting('statement_timeout')::interval, '0') / 2);
    deadline  timestamptz := clock_timestamp() + remaining;
    moved     regclass[] := '{}';
    slept     text;
BEGIN
    IF cardinality(sequences) <> cardinality(seen) OR nap < '1 millisecond' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgonce: give one position for each sequence, and a nap of at least a millisecond';
    END IF;
    LOOP
        FOR i IN 1 .. cardinality(sequences) LOOP
            -- The value is NULL until the sequence has been used.
            IF pg_sequence_last_value(sequences[i]) <> seen[i] THEN
                moved := moved || sequences[i];
            END IF;
        END LOOP;
        EXIT WHEN cardinality(moved) > 0 OR remaining <= '0' OR clock_timestamp() >= deadline;
        -- An assignment, because PERFORM would start a query for each nap.
        slept := pg_sleep(date_part('epoch', least(nap, remaining)));
        remaining := remaining - nap;
    END LOOP;
    RETURN moved;
END
$$;
-- +goose StatementEnd
GRANT EXECUTE ON FUNCTION {schema}.outbox_await_position TO PUBLIC;
