"""Which replicas start, stop, move or give way, and when nodes are added."""
