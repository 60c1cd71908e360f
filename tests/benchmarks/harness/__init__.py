"""Starts Turnbridge and its peers as processes, and measures them from outside."""
