"""When each request goes to an engine, and which are refused. Start at scheduler.py."""
