"""Checks that turn headers, engine table and measurements into findings."""
