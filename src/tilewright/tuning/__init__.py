"""Measures schedules on this machine, and keeps the fastest."""
