"""`PostgresStore`, which keeps runs in a database that replicas on many machines can share."""
