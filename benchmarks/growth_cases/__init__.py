"""The jobs that `growth.py` measures. Each takes a meter, a store and a size."""
