"""Measurements of speed, memory and accuracy. Not part of the package."""

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
