"""Looks inside a model: where its time goes, and where its answers first differ."""
