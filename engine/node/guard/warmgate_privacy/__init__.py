"""Keeps tenants apart inside vLLM, and keeps it from fetching inner addresses for them.

This runs in vLLM's environment, on versions that it has never seen. Where a part cannot be put in
place, the requests that need it are refused, and all others are served.
docs/contributing.md lists the names of vLLM that it uses.
"""
