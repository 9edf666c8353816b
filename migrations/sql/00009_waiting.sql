-- +goose Up

-- What an operator has paused. A consumer reads these before its first message,
-- and then every second.
CREATE TABLE {schema}.inbox_pause (
    paused_at timestamptz NOT NULL DEFAULT now(),
    consumer  text COLLATE "C" NOT NULL,
    type      text COLLATE "C" NOT NULL DEFAULT '', -- empty for the whole consumer
    paused_by text NOT NULL DEFAULT '',
    reason    text NOT NULL DEFAULT '',
    CONSTRAINT inbox_pause_pkey PRIMARY KEY (consumer, type)
);
CALL {schema}.carry_grants('SELECT', '{schema}.inbox_aside', 'SELECT ON {schema}.inbox_pause');
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_discarded', 'INSERT, DELETE ON {schema}.inbox_pause');

-- Where a limit keeps a running consumer's messages waiting. The instance renews
-- its rows while that lasts, so those of one that has died just expire.
CREATE TABLE {schema}.inbox_limit (
    since      timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL,
    consumer   text COLLATE "C" NOT NULL,
    setting    text COLLATE "C" NOT NULL, -- a field of inbox.Config
    topic      text COLLATE "C" NOT NULL,
    key        text COLLATE "C" NOT NULL,
    CONSTRAINT inbox_limit_pkey PRIMARY KEY (consumer, setting, topic, key)
);
CALL {schema}.carry_grants('SELECT', '{schema}.inbox_aside', 'SELECT ON {schema}.inbox_limit');
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_aside', 'INSERT, UPDATE, DELETE ON {schema}.inbox_limit');

-- deferred: the message is here because its type was paused or its key was busy,
-- or behind one that is. It is no failure for as long as its reason is empty.
--
-- waits_for: what keeps the row from running, apart from parked_at and retry_at.
-- That is 'key' for an older row of its key, or a gate such as 'pause:<type>'. It
-- only spares polls from looking at the row. Order never depends on it, and polls
-- correct it, so whoever writes to this table may ignore it.
--
-- tally: a running count of the key's rows that count against MaxHeldPerKey. The
-- newest row's less the oldest's says how many are held, without counting them.
ALTER TABLE {schema}.inbox_aside ADD COLUMN deferred boolean, ADD COLUMN waits_for text COLLATE "C", ADD COLUMN tally bigint;
