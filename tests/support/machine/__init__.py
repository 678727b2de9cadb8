"""A reference model of runs, leases and sessions, and the rig that it is compared with."""
