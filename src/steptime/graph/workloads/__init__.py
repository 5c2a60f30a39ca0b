"""Workloads compose an engine's passes into the stages of a graph."""
