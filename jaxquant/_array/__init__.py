"""Schemes, QArray, and the conversions to and from it."""
