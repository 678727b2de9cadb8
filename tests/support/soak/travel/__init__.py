"""A soak of effects: trips are booked while workers die and runs are aborted."""
