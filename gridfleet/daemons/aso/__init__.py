"""Stage-out and publication, after ASO (https://github.com/dmwm/AsyncStageout)."""
