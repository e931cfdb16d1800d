"""Kernels that were timed on a real H100, to hold the estimator to."""
