-- +goose Up

-- A source with a tenant folded in, as Go's producers store and send it. Give the
-- result as the source of enqueue, schedule, cancel, claim and their like. Those that
-- enqueue then fold the same tenant into the key. Without a tenant the source stays as it is.
-- +goose StatementBegin
CREATE FUNCTION {schema}.for_tenant(tenant text, source text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    plain  text := {schema}.trim_space(source);
    folded text := 'pgonce-tenant:' || replace(replace(tenant COLLATE "C", '%', '%25'), '/', '%2F') || '/' || plain;
BEGIN
    -- An empty source is for the function that gets it to refuse.
    IF coalesce(tenant, '') = '' OR coalesce(plain, '') = '' THEN
        RETURN source;
    ELSIF octet_length(folded) > 255 THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            'pgonce: tenant and source are stored together, and are %s bytes over the limit of 255: shorten or hash the tenant', octet_length(folded) - 255);
    END IF;
    RETURN folded;
END
$$;
-- +goose StatementEnd

-- The tenant in a stored source or key. It is empty if there is none.
-- +goose StatementBegin
CREATE FUNCTION {schema}.tenant_of(folded text) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT CASE WHEN folded COLLATE "C" ~ '^pgonce-tenant:(?:[^/%]|%25|%2F)+/.'
        THEN replace(replace(split_part(substr(folded COLLATE "C", length('pgonce-tenant:') + 1), '/', 1), '%2F', '/'), '%25', '%')
        ELSE '' END
$$;
-- +goose StatementEnd

GRANT EXECUTE ON FUNCTION {schema}.for_tenant, {schema}.tenant_of TO PUBLIC;
