CREATE TABLE payments (
    order_id     text PRIMARY KEY,
    cents        bigint NOT NULL,
    status       text NOT NULL DEFAULT 'pending' CHECK (status IN ('pending', 'paid', 'declined')),
    charge_id    text
);
