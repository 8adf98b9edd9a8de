"""Checking this machine."""

from offline_rl._doctor import Finding, doctor

__all__ = ["Finding", "doctor"]
