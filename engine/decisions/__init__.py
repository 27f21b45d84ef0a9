"""Pure functions, from a snapshot to a decision. Each folder imports only those below it.

plan.py, changes.py   what `warmgate plan` shows
fleet/                which replicas start, stop, move or give way
placing/              which nodes and cards a replica gets, and why one does not fit
vllm/                 what is particular to starting vLLM
models/               what a model's files say
"""
