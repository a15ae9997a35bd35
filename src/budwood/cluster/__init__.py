"""Replicas of the server on Ray Serve. Ray places, checks, restarts and scales them."""
