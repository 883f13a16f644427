"""Millrace on the cases that Helix (Mei et al., ASPLOS 2025) published."""
