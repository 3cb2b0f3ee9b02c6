"""`gridfleet set` on a database whose work has not all arrived."""

import pytest
from support.commands import ask, init, refusal

LATER = {
    "request": '[[requests]]\nat = "1d"',
    "stream of chains": '[[requests]]\nrate = "1/d"\ncount = 2\nchain = [{ name = "b" }]',
    "recovery": '[[requests]]\nname = "a"\n[[requests]]\nresubmits = "a"\nat = "1d"',
}


@pytest.mark.parametrize("work", LATER)
def test_a_setting_changes_while_a_request_is_still_to_arrive(work):
    init(LATER[work])
    assert ask("set", "retry.transfer.cooloff=30m")["changes"][0]["value"] == "30m"


def test_a_limit_below_the_attempt_that_later_work_starts_on_is_refused():
    init('[[tasks]]\nat = "1d"\nattempt = 3')
    assert "needs 3 attempts" in refusal("set", "retry.node.max_attempts=2")
