"""Errors, result types, settings, paths and the worker pool. Imports nothing else of the package."""
