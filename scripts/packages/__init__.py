"""Puts a finished build together as an installation or as packages. Linux only."""
