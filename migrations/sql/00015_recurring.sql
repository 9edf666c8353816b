-- +goose Up

-- Events that are enqueued again and again. Whoever releases scheduled events works
-- out the ticks, and appends them to the log in the transaction that moves done_until.
CREATE TABLE {schema}.outbox_recurring (
    declared_at  timestamptz NOT NULL,
    -- Every tick up to this time has been dealt with.
    done_until   timestamptz NOT NULL,
    -- When the row must be looked at next. That is its next tick, once that is known.
    next_at      timestamptz NOT NULL,
    every        interval,
    skip_missed  boolean NOT NULL,
    id           text COLLATE "C" NOT NULL, -- of this declaration: a change gives a new one
    cron         text NOT NULL,
    time_zone    text NOT NULL,
    problem      text NOT NULL DEFAULT '', -- why its ticks cannot be worked out
    source       text COLLATE "C" NOT NULL,
    topic        text COLLATE "C" NOT NULL,
    type         text COLLATE "C" NOT NULL,
    key          text COLLATE "C" NOT NULL,
    biz_id       text COLLATE "C" NOT NULL,
    content_type text NOT NULL,
    headers      jsonb,
    payload      bytea NOT NULL,
    CONSTRAINT outbox_recurring_pkey PRIMARY KEY (biz_id, source, type),
    CONSTRAINT outbox_recurring_has_usable_times CHECK (done_until >= 'epoch' AND done_until <= '9000-01-01 00:00+00' AND isfinite(next_at))
);
CREATE INDEX outbox_recurring_id ON {schema}.outbox_recurring (id);
CREATE INDEX outbox_recurring_next ON {schema}.outbox_recurring (next_at);
CREATE INDEX outbox_recurring_invalid ON {schema}.outbox_recurring (declared_at) WHERE problem <> '';
CALL {schema}.carry_grants('SELECT', '{schema}.outbox_scheduled', 'SELECT ON {schema}.outbox_recurring');
CALL {schema}.carry_grants('DELETE', '{schema}.outbox_scheduled', 'SELECT, INSERT, UPDATE, DELETE ON {schema}.outbox_recurring');

-- Stores a recurring event that has been checked, for recur and the Go package outbox.
-- +goose StatementBegin
CREATE FUNCTION {schema}.outbox_declare(d {schema}.outbox_recurring) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- Every instance declares the same at each start. That must not even lock the row.
    IF EXISTS (SELECT FROM {schema}.outbox_recurring AS r WHERE (r.biz_id, r.source, r.type) = (d.biz_id, d.source, d.type)
        AND (r.every, r.skip_missed, r.cron, r.time_zone, r.topic, r.key, r.content_type, r.headers, r.payload)
            IS NOT DISTINCT FROM (d.every, d.skip_missed, d.cron, d.time_zone, d.topic, d.key, d.content_type, d.headers, d.payload))
    THEN
        RETURN;
    END IF;
    d.declared_at := clock_timestamp();
    d.done_until := d.declared_at;
    d.next_at := d.declared_at;
    d.problem := '';
    INSERT INTO {schema}.outbox_recurring AS r SELECT d.*
    ON CONFLICT ON CONSTRAINT outbox_recurring_pkey DO UPDATE SET
        (declared_at, every, skip_missed, id, cron, time_zone, problem, topic, key, content_type, headers, payload) =
            (d.declared_at, d.every, d.skip_missed, d.id, d.cron, d.time_zone, '', d.topic, d.key, d.content_type, d.headers, d.payload),
        -- The new schedule applies from now. If a tick is overdue it applies from that
        -- tick on, so that a deployment during an outage loses none.
        (done_until, next_at) = (SELECT since, since FROM greatest(r.done_until, least(d.declared_at, r.next_at - interval '1 microsecond')) AS since);
END
$$;
-- +goose StatementEnd

-- Declares a recurring event, or changes the one with this source, type and biz ID.
-- Only the shape of a cron expression is checked here: status reports the rest.
-- +goose StatementBegin
CREATE FUNCTION {schema}.recur(
    source text, topic text, type text, biz_id text, cron text DEFAULT NULL, time_zone text DEFAULT NULL, every interval DEFAULT NULL,
    skip_missed boolean DEFAULT false, payload bytea DEFAULT '', key text DEFAULT NULL, headers jsonb DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    never   CONSTANT timestamptz := '9999-12-31 00:00+00';
    d       {schema}.outbox_recurring;
    problem text;
BEGIN
    d.cron := coalesce(btrim(cron), '');
    d.time_zone := coalesce(time_zone, '');
    d.every := every;
    d.skip_missed := coalesce(skip_missed, false);
    problem := CASE
        WHEN coalesce(biz_id, '') = '' THEN 'biz_id is empty: name the recurring event, such as nightly-report'
        WHEN (d.cron = '') = (every IS NULL) THEN 'give either cron or every'
        WHEN every IS NOT NULL AND d.time_zone <> '' THEN 'time_zone is set with every, which knows no time of day: use cron'
        WHEN date_trunc('month', every) <> '0' THEN 'every has months or years, whose length varies: use cron'
        WHEN every NOT BETWEEN '1 second' AND '366 days' THEN 'every is out of range: use 1 second to 366 days'
        WHEN octet_length(d.cron) > 255 OR d.cron COLLATE "C" !~ '^(|@(yearly|annually|monthly|weekly|daily|midnight|hourly)|([0-9A-Za-z*?,/#-]+[[:space:]]+){4}[0-9A-Za-z*?,/#-]+)$'
            THEN 'cron is invalid: give minute, hour, day, month and weekday, such as 30 2 * * *'
        WHEN d.time_zone NOT IN ('', 'UTC') AND d.time_zone COLLATE "C" !~ '^[A-Za-z0-9_+/-]{1,64}$'
            THEN 'time_zone is invalid: give a name such as Europe/Berlin'
    END;
    IF problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgonce: ' || problem;
    END IF;
    -- This fails for a zone that PostgreSQL does not know.
    PERFORM now() AT TIME ZONE nullif(d.time_zone, '');

    -- Scheduling the event and taking it back checks it, and fills in its defaults, by the rules of any other.
    d.id := {schema}.schedule(source, topic, type, payload, key, biz_id, headers, never);
    DELETE FROM {schema}.outbox_scheduled AS s WHERE s.due_at = never AND s.biz_id = recur.biz_id AND s.id = d.id
    RETURNING s.source, s.topic, s.type, s.key, s.biz_id, s.content_type, s.headers, s.payload
    INTO d.source, d.topic, d.type, d.key, d.biz_id, d.content_type, d.headers, d.payload;
    PERFORM {schema}.outbox_declare(d);
END
$$;
-- +goose StatementEnd

-- Removes a recurring event, and says whether there was one.
-- +goose StatementBegin
CREATE FUNCTION {schema}.stop_recurring(source text, type text, biz_id text) RETURNS boolean LANGUAGE sql AS $$
    WITH stopped AS (
        DELETE FROM {schema}.outbox_recurring AS r
        WHERE r.biz_id = stop_recurring.biz_id AND r.source = {schema}.trim_space(stop_recurring.source) AND r.type = stop_recurring.type
        RETURNING 1
    )
    SELECT EXISTS (SELECT FROM stopped)
$$;
-- +goose StatementEnd

GRANT EXECUTE ON FUNCTION {schema}.outbox_declare, {schema}.recur, {schema}.stop_recurring TO PUBLIC;
