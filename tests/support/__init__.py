"""Helpers that tests share. `from support import ...` works in the test process and on the ranks."""
