"""The state on a PostgreSQL server, which many machines share. It needs the `postgres` extra."""
