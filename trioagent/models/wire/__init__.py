"""What the clients of all three APIs share: addresses, streams, schemas, failures and retries."""
