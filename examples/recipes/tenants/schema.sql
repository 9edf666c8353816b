CREATE TABLE invoices (
    tenant text NOT NULL DEFAULT current_setting('app.tenant'),
    number text NOT NULL,
    cents  bigint NOT NULL,
    paid   boolean NOT NULL DEFAULT false,
    PRIMARY KEY (tenant, number)
);
ALTER TABLE invoices ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY own_tenant ON invoices USING (tenant = nullif(current_setting('app.tenant', true), ''));
