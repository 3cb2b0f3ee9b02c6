"""Which work may move on. The daemons decide by these rules, and `why` explains by them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from sqlite3 import Row

from gridfleet.common.states import (
    ELEMENT,
    NODE,
    TRANSFER,
    Category,
    Element,
    Node,
    Publication,
    Request,
    among,
)
from gridfleet.core.elements import CLEANUP
from gridfleet.core.requests import UNFINISHED
from gridfleet.core.tasks import TaskKind

WANTS_A_SLOT = (Node.UNSUBMITTED, Node.RUNNING, Node.COOLOFF)

NODES_MAY_YET_FAIL = (*UNFINISHED, Request.ABORTED, Request.FORCE_COMPLETE)
"""A Resubmission is not split while its original is in one of these."""

_LIVE = f"n.state IN {among(NODE.live)} AND n.error IS NULL"
UNWANTED_NODES = f"""
    SELECT n.*, 'its request was cancelled' AS why, 1 AS cause, e.id AS parent
    FROM element e CROSS JOIN node n ON n.element = e.id
    WHERE e.state = {Element.CANCEL_REQUESTED} AND e.due IS NOT NULL AND e.stage != {CLEANUP}
      AND {_LIVE}
    UNION ALL
    SELECT n.*, task.killed, 2, task.id FROM task CROSS JOIN node n ON n.task = task.id
    WHERE task.killed IS NOT NULL AND {_LIVE}
    ORDER BY cause, parent, state, id
"""

HAS_A_WRITER = "EXISTS (SELECT 1 FROM dropbox_input WHERE file = t.file)"
"""A destination file has one writer: transfer `t` waits until FTS has ended any earlier one."""

_READY = f"state = {Publication.NEW} AND due IS NOT NULL"
READY_DATASETS = f"""
    SELECT p.task, count(*) AS ready, task.published,
           coalesce(task.published, min(p.created)) AS since
    FROM (SELECT task, created FROM publication INDEXED BY publication_due WHERE {_READY}) p
    CROSS JOIN task ON task.id = p.task
    GROUP BY p.task ORDER BY p.task
"""
OLDEST_READY_FILES = f"""
    SELECT p.id, p.attempt, t.name, t.file
    FROM (SELECT * FROM publication WHERE task = :task AND {_READY} ORDER BY id LIMIT :count) p
    CROSS JOIN transfer t ON t.id = p.id
    ORDER BY p.id
"""
TASK_HAS_ENDED = f"""
    SELECT CASE kind
        WHEN '{TaskKind.CRAB}' THEN NOT EXISTS (
            SELECT 1 FROM node WHERE task = task.id AND state IN {among(NODE.live)})
        WHEN '{TaskKind.TRANSFERS}' THEN NOT EXISTS (
            SELECT 1 FROM stream WHERE due IS NOT NULL AND kind = 'transfer' AND name = task.name
        ) AND NOT EXISTS (
            SELECT 1 FROM transfer
            WHERE state IN {among(TRANSFER.live)} AND due IS NOT NULL AND task = task.id)
        ELSE (SELECT state NOT IN {among(UNFINISHED)} FROM request WHERE id = task.request)
    END FROM task WHERE id = :task
"""


class SiteLoad:
    """The jobs that the agent has charged to each site, by their priority."""

    QUERY = f"""
        SELECT e.site, r.priority, r.name AS request,
               iif(e.stage IS NULL, e.jobs, (
                   SELECT count(*) FROM node WHERE element = e.id AND state IN {among(WANTS_A_SLOT)}
               )) AS jobs
        FROM element e CROSS JOIN request r ON r.id = e.request
        WHERE e.state IN {among(ELEMENT.of(Category.PENDING, Category.ACTIVE))}
          AND e.due IS NOT NULL
        ORDER BY e.state, e.due, e.id
    """

    def __init__(self, charges: Sequence[Row], farm: Mapping[str, int], depth: float) -> None:
        self._farm = farm
        self._depth = depth
        self._jobs: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._charges = charges
        for each in charges:
            self.charge(each["site"], each["priority"], each["jobs"])

    def charge(self, site: str, priority: int, jobs: int) -> None:
        self._jobs[site][priority] += jobs

    def limit(self, site: str) -> float:
        return self._farm[site] * (1 + self._depth)

    def has_room(self, site: str, priority: int) -> bool:
        """As in WMCore, an element's own size is not checked, and lower priorities do not count."""
        ahead = sum(jobs for other, jobs in self._jobs[site].items() if other >= priority)
        return ahead < self.limit(site)

    def ahead(self, site: str, priority: int) -> Counter[str]:
        """By request, the stored charges that count against this priority."""
        jobs = Counter[str]()
        for each in self._charges:
            if each["site"] == site and each["priority"] >= priority:
                jobs[each["request"]] += each["jobs"]
        return jobs
