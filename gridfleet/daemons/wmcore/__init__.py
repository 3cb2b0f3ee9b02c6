"""Requests and their elements, after WMCore (https://github.com/dmwm/WMCore)."""
