"""Batch norm with a residual and an activation, in either layout."""
