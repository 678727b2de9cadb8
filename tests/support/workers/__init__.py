"""Worker processes that tests start and kill."""
