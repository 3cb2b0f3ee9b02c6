"""Running jobs and their reports, after DIRAC (https://github.com/DIRACGrid/DIRAC)."""
