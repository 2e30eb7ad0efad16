"""Torch workers: batching, processes and Ray."""
