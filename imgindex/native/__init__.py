"""Kernel decorators, SIMD and access to mapped memory."""
