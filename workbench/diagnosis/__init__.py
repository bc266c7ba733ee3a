"""Checks that turn headers, engine stories and measurements into findings."""
