"""The fast engine: the daemons' history of nodes and transfers, computed without a store.

The daemons are the definition. This package holds only queues and turns, and calls the same rules
as they do. `run.simulate` is the way in, and `coverage.refusal` says what is left to the daemons.

    draws.py        what a seed decides under every policy
    jobs.py         dagman, submitd and the job wrapper, with Condor in condor.py
    post_job.py     PostJob
    stage_out.py    AsynchTransfer, FTSMonitor, Reporter and RetryManager, with FTS in fts.py
    metrics.py      the metrics of the rows in rows.py

Two modules only save time, where nothing has to wait for a slot:

    first_tries.py  keeps the work that no retry policy can change
    unqueued.py     follows bare transfers one by one
"""
