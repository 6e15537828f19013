"""Bare Debian hosts on this machine, in a network of their own with no route out."""
