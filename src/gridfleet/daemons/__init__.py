"""Every service and daemon, in the order in which they take their turns at one instant."""

from typing import Any

from gridfleet import services
from gridfleet.core.arrivals import Arrivals
from gridfleet.core.daemon import Daemon
from gridfleet.daemons.agent import Agent
from gridfleet.daemons.asynch_transfer import AsynchTransfer
from gridfleet.daemons.dagman import Dagman
from gridfleet.daemons.dbs_publisher import DbsPublisher
from gridfleet.daemons.fts_monitor import FtsMonitor
from gridfleet.daemons.global_workqueue import GlobalWorkQueue
from gridfleet.daemons.job_wrapper import JobWrapper
from gridfleet.daemons.ms_monitor import MsMonitor
from gridfleet.daemons.ms_rule_cleaner import MsRuleCleaner
from gridfleet.daemons.ms_transferor import MsTransferor
from gridfleet.daemons.operator import Operator
from gridfleet.daemons.post_job import PostJob
from gridfleet.daemons.reporter import Reporter
from gridfleet.daemons.reqmgr import ReqMgr
from gridfleet.daemons.retry_manager import RetryManager
from gridfleet.daemons.stalled_job_agent import StalledJobAgent
from gridfleet.daemons.submitd import Submitd
from gridfleet.services.service import Service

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
OWNERS = {state: daemon for daemon in _DAEMONS for state in daemon.owns}
