-- Orders.
CREATE TABLE IF NOT EXISTS checkout_order (
    id       text PRIMARY KEY,
    quantity integer NOT NULL,
    cents    integer NOT NULL,
    status   text NOT NULL DEFAULT 'pending'
);

-- The warehouse.
CREATE TABLE IF NOT EXISTS checkout_stock (
    sku      text PRIMARY KEY,
    supplied integer NOT NULL,
    on_hand  integer NOT NULL CHECK (on_hand >= 0)
);
INSERT INTO checkout_stock SELECT 'sku-' || n, 10000, 10000 FROM generate_series(0, 19) AS n ON CONFLICT DO NOTHING;

-- What the warehouse has done. Undoing adds a negative row. No constraint hides a
-- command that is applied twice, so the ledger would show one.
CREATE TABLE IF NOT EXISTS checkout_movement (
    order_id text NOT NULL,
    sku      text NOT NULL,
    reserved integer NOT NULL DEFAULT 0,
    parcels  integer NOT NULL DEFAULT 0
);
