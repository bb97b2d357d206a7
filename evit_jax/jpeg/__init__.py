"""Keyless bit work on JPEG scans and on the cipher file's header."""
