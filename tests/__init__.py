"""The tests, in the same folders as the source. As a package, they shadow no library."""
