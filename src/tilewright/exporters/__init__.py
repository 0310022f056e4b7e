"""Gives a graph of core operators to other tools."""
