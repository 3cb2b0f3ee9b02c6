"""Where a request's input goes, where and in which order its work runs, and what is let go."""

from collections import Counter

import pytest
from support import HOUR, MINUTE, query
from support.requests import MAIN_LINE, act, assert_stuck, reason, request, soak_requests, when

pytestmark = pytest.mark.usefixtures("polled_in_campaign")

SITES = [{"name": name} for name in ("T1_A", "T1_A_Disk", "T2_B", "T2_C", "T3_D")]
ONE_AT_A_TIME = {"rucio": {"slots_per_site": 1}}
DB = "run.db"


def data(files=8, **keys):
    return [{"name": "d", "files": files, "files_per_block": 1, "events_per_file": 600, **keys}]


def reader(name="r", **keys):
    return request(name, input_dataset="d", **keys)


def job_sites():
    return {site for (site,) in query(DB, "SELECT site FROM job")}


def copies():
    """The sites to which each block was copied."""
    return query(DB, "SELECT DISTINCT block, lane FROM rucio_replica WHERE source IS NOT NULL")


@pytest.mark.parametrize(
    ("lists", "sites"),
    [
        ({"site_whitelist": ["T2_B", "T2_C"]}, {"T2_B", "T2_C"}),
        ({"site_blacklist": ["T1_A", "T2_B", "T3_D"]}, {"T2_C"}),
    ],
)
async def test_jobs_run_only_where_the_site_lists_allow(lists, sites):
    small = [{"name": name, "slots": 3} for name in ("T1_A", "T2_B", "T2_C", "T3_D")]
    await soak_requests(request(jobs=6, **lists), sites=small, db=DB)
    assert job_sites() == sites


async def test_each_element_runs_where_its_block_was_placed_and_never_at_a_tier_3():
    await soak_requests(reader(), datasets=data(30), sites=SITES, db=DB)
    ran = query(
        DB,
        """SELECT DISTINCT e.block, job.site
                   FROM element e JOIN node n ON n.element = e.id JOIN job ON job.node = n.id""",
    )
    assert sorted(ran) == sorted(copies())
    assert job_sites() == {"T1_A", "T2_B", "T2_C"}


async def test_input_that_is_already_at_an_allowed_sites_disk_is_not_copied():
    await soak_requests(reader(), datasets=data(sites=["T1_A_Disk"]), sites=SITES, db=DB)
    assert (copies(), job_sites()) == ([], {"T1_A"})


@pytest.mark.parametrize(
    ("sites", "lists"),
    [
        (SITES[:3], {"site_blacklist": ["T1_A"]}),
        ([{"name": "T1_A", "slots": 0}, {"name": "T2_B"}], {}),
    ],
)
async def test_without_a_whitelist_input_goes_only_where_its_jobs_can_run(sites, lists):
    run = await soak_requests(reader(**lists), datasets=data(sites=["T1_A"]), sites=sites, db=DB)
    assert run.path("request", "r") == MAIN_LINE
    assert job_sites() == {"T2_B"}


async def test_blocks_kept_together_get_their_copies_at_the_same_sites():
    await soak_requests(reader(copies=2, keep_together=True), datasets=data(), sites=SITES, db=DB)
    assert list(Counter(site for _, site in copies()).values()) == [8, 8]


async def test_trusted_site_lists_let_jobs_run_away_from_their_input():
    lists = {"site_whitelist": ["T1_A_Disk", "T3_D"], "trust_sitelists": True}
    await soak_requests(reader(**lists), datasets=data(), sites=SITES, db=DB)
    assert ({site for _, site in copies()}, job_sites()) == ({"T1_A"}, {"T3_D"})


@pytest.mark.parametrize(
    ("stuck", "status"),
    [
        (request(team="nobody"), "acquired"),
        (request(site_whitelist=["T1_A_Disk"]), "acquired"),
        (reader(site_whitelist=["T1_A_Disk"]), "acquired"),
        (reader(site_whitelist=["T3_D"]), "assigned"),
    ],
)
async def test_a_request_that_cannot_run_ends_the_run_at_once(stuck, status):
    assert_stuck(await soak_requests(stuck, datasets=data(), sites=SITES), status)


async def test_adding_the_site_beside_its_disk_frees_a_stuck_request():
    run = await soak_requests(
        reader(site_whitelist=["T1_A_Disk"]),
        datasets=data(),
        sites=SITES,
        actions=[act("2h", site_whitelist=["T1_A", "T1_A_Disk"])],
    )
    assert run.times("element", to="Negotiating")[0] == 2 * HOUR + 3 * MINUTE
    assert run.path("request", "r") == MAIN_LINE


async def test_the_agent_pulls_only_for_its_teams():
    run = await soak_requests(
        request(team="mc"), request("ours", team="t0"), overrides={"daemons.agent.teams": ["t0"]}
    )
    assert run.states["request"] == {"acquired": 1, "normal-archived": 1}
    assert_stuck(run, "acquired")


async def test_higher_priority_is_pulled_first_and_a_change_of_priority_counts():
    run = await soak_requests(
        *(request(name, priority=p) for name, p in (("low", 1), ("high", 3), ("r", 2), ("up", 0))),
        sites=[{"name": "T2_A", "slots": 1}],
        actions=[act("30m", name="up", priority=4)],
    )
    assert [row.id for row in run.rows("element", to="Negotiating")] == [
        *("high/1", "up/1", "r/1", "low/1")
    ]


@pytest.mark.parametrize(("fraction", "files"), [(1, 8), (0.5, 4), (0.51, 5)])
async def test_staging_ends_at_the_campaigns_fraction(fraction, files):
    run = await soak_requests(
        reader(campaign="c"),
        campaigns=[{"name": "c", "partial_copy": fraction}],
        datasets=data(),
        grid=ONE_AT_A_TIME,
    )
    assert when(run, "staged") - when(run, "staging") == files * 10 * MINUTE
    assert reason(run, "staged") == f"{files / 8:.1%} of input in place"
    assert run.times("element", "r/8", "Negotiating")[0] >= when(run, "staging") + 80 * MINUTE
    assert run.path("request", "r") == MAIN_LINE


async def test_rucio_copies_as_many_files_at_once_as_it_has_slots():
    run = await soak_requests(reader(), datasets=data(), grid={"rucio": {"slots_per_site": 3}})
    assert when(run, "staged") - when(run, "staging") == 3 * 10 * MINUTE


@pytest.mark.parametrize("target", ["rucio", "T1_A", "T2_B", "T1_A->T2_B"])
async def test_copies_stand_still_during_an_outage(target):
    run = await soak_requests(
        reader(site_whitelist=["T2_B"], destination="T2_C"),
        datasets=data(2, sites=["T1_A_Disk"]),
        sites=SITES,
        grid=ONE_AT_A_TIME,
        faults=[{"target": target, "at": "15m", "duration": "1h"}],
    )
    assert when(run, "staged") - when(run, "staging") == 2 * 10 * MINUTE + HOUR


async def test_an_outage_without_end_leaves_the_request_staging():
    faults = [{"target": "rucio", "duration": "never"}]
    assert_stuck(await soak_requests(reader(), datasets=data(), faults=faults), "staging")


async def test_input_is_released_by_its_last_reader_and_output_by_its_own_request():
    run = await soak_requests(
        reader(), reader("slow", time_per_event="10s"), datasets=data(2), db=DB
    )
    first, last = (1000 * when(run, "normal-archived", name) for name in ("r", "slow"))
    assert first < last
    assert dict(query(DB, "SELECT name, released FROM rucio_rule")) == {
        "r output": first,
        "r input 1": last,
        "slow output": last,
        "slow input 1": last,
    }
    assert query(DB, "SELECT deleted FROM rucio_replica") == [(last,)] * 2


async def test_released_input_is_copied_again_for_a_later_request():
    run = await soak_requests(
        reader(), reader("later", at="3h"), datasets=data(2), grid=ONE_AT_A_TIME
    )
    assert when(run, "normal-archived") < 3 * HOUR
    assert when(run, "staged", "later") - when(run, "staging", "later") == 20 * MINUTE


async def test_archiving_an_aborted_request_gives_its_rucio_slots_to_the_next():
    run = await soak_requests(
        reader(),
        request("next", input_dataset="small", at="10m"),
        datasets=data(100) + data(1, name="small"),
        grid=ONE_AT_A_TIME,
        actions=[act("30m", "aborted")],
    )
    assert when(run, "staged", "next") == when(run, "aborted-archived") + 10 * MINUTE


async def test_an_operator_may_release_a_request_that_is_staging():
    run = await soak_requests(
        reader(), datasets=data(), grid=ONE_AT_A_TIME, actions=[act("30m", "staged")]
    )
    assert when(run, "staged") == 30 * MINUTE
    # Each element still waits for its own block, and the last takes 8 x 10 minutes.
    assert run.times("element", "r/1", "Negotiating")[0] < 60 * MINUTE
    assert run.times("element", "r/8", "Negotiating")[0] >= when(run, "staging") + 80 * MINUTE
    assert run.path("request", "r") == MAIN_LINE
