"""Every member of a run, in the order in which they take their turns at one instant."""

from typing import Any

from gridfleet.daemons.arrivals import Arrivals
from gridfleet.daemons.aso.asynch_transfer import AsynchTransfer
from gridfleet.daemons.aso.dbs_publisher import DbsPublisher
from gridfleet.daemons.aso.fts_monitor import FtsMonitor
from gridfleet.daemons.aso.reporter import Reporter
from gridfleet.daemons.aso.retry_manager import RetryManager
from gridfleet.daemons.base import Daemon
from gridfleet.daemons.crab.dagman import Dagman
from gridfleet.daemons.crab.post_job import PostJob
from gridfleet.daemons.crs.submitd import Submitd
from gridfleet.daemons.dirac.job_wrapper import JobWrapper
from gridfleet.daemons.dirac.stalled_job_agent import StalledJobAgent
from gridfleet.daemons.grid import services
from gridfleet.daemons.grid.service import Service
from gridfleet.daemons.wmcore.agent import Agent
from gridfleet.daemons.wmcore.global_workqueue import GlobalWorkQueue
from gridfleet.daemons.wmcore.ms_monitor import MsMonitor
from gridfleet.daemons.wmcore.ms_rule_cleaner import MsRuleCleaner
from gridfleet.daemons.wmcore.ms_transferor import MsTransferor
from gridfleet.daemons.wmcore.operator import Operator
from gridfleet.daemons.wmcore.reqmgr import ReqMgr

SERVICES: dict[str, type[Service]] = {
    service.name: service for service in (Arrivals, *services.SERVICES)
}

_DAEMONS: tuple[type[Daemon[Any]], ...] = (
    MsTransferor,
    MsMonitor,
    GlobalWorkQueue,
    Agent,
    ReqMgr,
    MsRuleCleaner,
    Operator,
    Dagman,
    PostJob,
    Submitd,
    JobWrapper,
    StalledJobAgent,
    AsynchTransfer,
    FtsMonitor,
    Reporter,
    RetryManager,
    DbsPublisher,
)
DAEMONS = {daemon.name: daemon for daemon in _DAEMONS}
