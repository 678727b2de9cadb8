"""These modules are the subcommands. Each takes the parsed arguments and returns an exit code."""
