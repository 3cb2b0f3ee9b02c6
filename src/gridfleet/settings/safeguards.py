"""Protections that can be switched off, to reproduce the incidents that their absence caused."""

from gridfleet.common.settings import Settings, setting


class Safeguards(Settings):
    """Each is on by default. See [incidents](incidents.md) for what happens without it."""

    cancel_in_flight: bool = setting(True, "PostJob's timeout also kills transfers past `NEW`.")
    overwrite: bool = setting(True, "A transfer may replace a file that is already there.")
    stable_fts_keys: bool = setting(True, "A repeated FTS submission is known to be the same one.")
    accept_already_published: bool = setting(True, "A block that is already in DBS is a success.")
    drop_bad_rows: bool = setting(True, "A file without metadata leaves the publisher's queue.")
    repeat_cancellation: bool = setting(True, "Elements written after an abort are caught too.")
    check_report_run: bool = setting(True, "A report from an earlier run changes nothing.")
