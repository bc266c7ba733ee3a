"""Judges, which hold one runner's tensors against another's, and the comparison that feeds them."""
