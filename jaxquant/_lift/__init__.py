"""The interpreter that runs a float function on QArrays."""
