"""This package speaks AG-UI."""
