"""Events, run records and the rules about them. No I/O and no await."""
