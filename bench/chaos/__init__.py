"""Breaks a real Ray cluster in every way under steady load, and checks every answer."""
