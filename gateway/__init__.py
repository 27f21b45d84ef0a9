"""The HTTP process between clients and replicas. Nothing here is public."""
