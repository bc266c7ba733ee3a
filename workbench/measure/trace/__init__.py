"""Holds each step of a traced engine against the emulation of that step, and finds what is wrong with it."""
