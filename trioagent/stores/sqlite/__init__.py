"""`SQLiteStore`, which keeps runs in one file that the processes of a machine can share."""
