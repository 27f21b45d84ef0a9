"""This folder goes on an engine's PYTHONPATH, so it holds the guard and nothing else."""
