"""Checks that turn headers, load reports and measurements into findings."""
