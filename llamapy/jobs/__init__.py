"""Batch jobs: JSON Lines in, JSON Lines out, on this machine or on a cluster."""
