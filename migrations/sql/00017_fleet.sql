-- +goose Up

DROP PROCEDURE {schema}.carry_grants;
