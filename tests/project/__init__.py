"""The project as a whole: its docs, public surface, install and benchmarks."""
