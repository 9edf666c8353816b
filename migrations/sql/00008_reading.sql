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
--
-- A sequence that is locked, dropped or forbidden counts as moved, so that it holds
-- up no other. The caller meets the error when it reads that outbox.
-- +goose StatementBegin
CREATE FUNCTION {schema}.outbox_await_position(sequences regclass[], seen bigint[], nap interval, timeout interval)
RETURNS regclass[] LANGUAGE plpgsql STRICT SET lock_timeout = '5ms' AS $$
DECLARE
    longest  interval := least(timeout, nullif(current_setting('statement_timeout')::interval, '0') / 2);
    deadline timestamptz := clock_timestamp() + longest;
    seconds  float8 := date_part('epoch', least(nap, longest));
    -- The naps are counted too, since the clock can be set back.
    naps     integer := CASE WHEN seconds > 0 THEN ceil(date_part('epoch', longest) / seconds) ELSE 0 END;
    moved    regclass[] := '{}';
    last     bigint;
BEGIN
    IF cardinality(sequences) <> cardinality(seen) OR nap < '1 millisecond' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgonce: give one position for each sequence, and a nap of at least a millisecond';
    END IF;
    FOR taken IN 0 .. naps LOOP
        FOR i IN 1 .. cardinality(sequences) LOOP
            -- The first look takes the sequence's lock. Later ones have it, so they spare the cost of a handler.
            IF taken = 0 THEN
                BEGIN
                    last := pg_sequence_last_value(sequences[i]);
                EXCEPTION WHEN OTHERS THEN
                    last := seen[i] + 1;
                END;
            ELSE
                last := pg_sequence_last_value(sequences[i]);
            END IF;
            -- The value is NULL until the sequence has been used.
            IF last <> seen[i] THEN
                moved := moved || sequences[i];
            END IF;
        END LOOP;
        -- The nap is part of this expression, because each statement adds to an idle server's work.
        EXIT WHEN CASE WHEN cardinality(moved) > 0 OR taken = naps OR clock_timestamp() >= deadline THEN true ELSE pg_sleep(seconds) IS NULL END;
    END LOOP;
    RETURN moved;
END
$$;
-- +goose StatementEnd
GRANT EXECUTE ON FUNCTION {schema}.outbox_await_position TO PUBLIC;
