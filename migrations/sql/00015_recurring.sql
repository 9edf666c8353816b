-- +goose Up

SELECT;
