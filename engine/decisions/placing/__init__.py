"""Which nodes and cards a replica gets, and why one does not fit."""
