"""Makes a scenario of FTS completion messages: arrivals, samples, outages and a retry policy."""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from heapq import heappop, heappush
from operator import attrgetter
from statistics import fmean, median, median_low

from gridfleet.analysis.files import peak
from gridfleet.analysis.statistics import statistic
from gridfleet.common.formatting import counted, listed, percent
from gridfleet.common.retry import RetryPolicy, mentions
from gridfleet.common.units import SECOND, show_duration, spell_duration, spell_size
from gridfleet.daemons.reporter import Reporter
from gridfleet.importers import fts_messages
from gridfleet.importers.draft import Draft, plain_name
from gridfleet.importers.fts_messages import STATE, Endpoint, Incomplete, LoggedAttempt, Message
from gridfleet.importers.fts_outages import LoggedOutage, find_outages, outside
from gridfleet.importers.fts_policy import File, Policy, infer_policy
from gridfleet.importers.reader import MAX_RECORDS, Options, Reader
from gridfleet.importers.source import Source
from gridfleet.scenario.loader import load_scenario
from gridfleet.settings.grid import FtsSettings, link_name

_MOST_ERRORS = 50
_RARER_ERRORS = "Error: one of the rarer errors"
_MOST_LISTED = 5


class FtsReader(Reader):
    kind = "FTS completion messages"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._attempts: list[LoggedAttempt] = []
        self._links: dict[tuple[Endpoint, Endpoint], tuple[str, str]] = {}
        self._left_out: list[str] = []

    @classmethod
    def recognises(cls, source: Source) -> bool:
        """Its other messages are recognised too, so that `read` can say what they are."""
        first = next(fts_messages.unwrap(source.first_record), {})
        return STATE in first or "dst_url" in first

    def read(self, source: Source) -> str:
        before = len(self._attempts)
        incomplete, first_line = Counter[str](), dict[str, int]()
        for line, record in source.records():
            for message in fts_messages.unwrap(record):
                try:
                    self._attempts.append(self._attempt(message))
                except Incomplete as lack:
                    incomplete[str(lack)] += 1
                    first_line.setdefault(str(lack), line)
                except ValueError as error:
                    raise source.error(line, str(error)) from None
            if len(self._attempts) > MAX_RECORDS:
                raise source.error(line, f"passes the limit of {MAX_RECORDS:,} messages")
        own = self._attempts[before:]
        if not own:
            cause, line = next(iter(first_line.items()))
            raise source.error(line, f"no message can be used: they {cause}")
        self._left_out += [
            f"{source.path.name}: messages that {lack}: {count:,} "
            f"(the first is on line {first_line[lack]:,})."
            for lack, count in incomplete.items()
        ]
        first, last = min(each.start for each in own), max(each.end for each in own)
        messages = counted(len(own) + incomplete.total(), "FTS completion message")
        return f"{messages}, from {_date(first)} to {_date(last)} UTC"

    def _attempt(self, message: Message) -> LoggedAttempt:
        if STATE not in message:
            kind = fts_messages.kind_of(message)
            raise ValueError(f"is {kind}; export only FTS's completion messages to this file")
        error = sys.intern(fts_messages.error(message))
        if not (url := message.get("dst_url")):
            raise Incomplete("have no dst_url, by which attempts are joined into files")
        ends = fts_messages.endpoint(message, "src"), fts_messages.endpoint(message, "dst")
        if not (link := self._links.get(ends)):
            link = self._links[ends] = repr(ends[0]), repr(ends[1])  # until all names are known
        start, end = fts_messages.times(message)
        size = fts_messages.size(message)
        return LoggedAttempt(start, end, link, hash(str(url)), size, error)

    @property
    def start(self) -> int:
        return min(attempt.start for attempt in self._attempts)

    def write(self, draft: Draft) -> None:
        draft.left_out += self._left_out
        self._name_sites(draft)
        _keep_common_errors(self._attempts, draft)
        attempts, files = _join(self._attempts, draft)
        policy = infer_policy(files, max(attempt.end for attempt in attempts))
        outages = find_outages(attempts)
        background = outside(attempts, outages)

        name = _write_arrivals(draft, files)
        _write_outages(draft, outages)
        background = _write_bad_files(draft, name, files, background, policy)
        _write_background(draft, background, attempts)
        _write_policy(draft, policy, files)
        _write_figures(draft, files, attempts, policy)

    def _name_sites(self, draft: Draft) -> None:
        """A host stands for its site, unless some message names that site."""
        endpoints = sorted({end for ends in self._links for end in ends})
        site_of = {end.host.lower(): end.site for end in reversed(endpoints) if end.site}
        spellings: dict[str, str] = {}

        def name(end: Endpoint) -> str:
            plain = plain_name(end.site or site_of.get(end.host.lower(), end.host))
            return spellings.setdefault(plain.lower(), plain)

        links = {link: (name(ends[0]), name(ends[1])) for ends, link in sorted(self._links.items())}
        for attempt in self._attempts:
            attempt.link = links[attempt.link]
        for site in sorted(spellings.values()):
            draft.site(site, slots=0)
        if hosts := {name(end) for end in endpoints if end.host.lower() not in site_of}:
            draft.inferred.append(
                f"No site is named for {listed(sorted(hosts), _MOST_LISTED)}, so each of these "
                "hosts is a site."
            )


def _keep_common_errors(attempts: list[LoggedAttempt], draft: Draft) -> None:
    errors = Counter(attempt.error for attempt in attempts if attempt.error)
    if rare := set(_commonest(errors)[_MOST_ERRORS:]):
        for attempt in attempts:
            if attempt.error in rare:
                attempt.error = _RARER_ERRORS
        draft.left_out.append(f"The texts of the {len(rare):,} rarest errors, which count as one.")


def _commonest(errors: Counter[str]) -> list[str]:
    return sorted(errors, key=lambda error: (-errors[error], error))


def _join(messages: list[LoggedAttempt], draft: Draft) -> tuple[list[LoggedAttempt], list[File]]:
    """The attempts and the files, in order of time. A copy after a success is a new file."""
    messages.sort(key=attrgetter("start", "end", "link", "error"))
    attempts: list[LoggedAttempt] = []
    files: list[File] = []
    latest: dict[int, list[LoggedAttempt]] = {}
    for attempt in messages:
        file = latest.get(attempt.file)
        if file and (file[-1].start, file[-1].end) == (attempt.start, attempt.end):
            continue
        if file and file[-1].error:
            attempt.number = len(file) + 1
            file.append(attempt)
        else:
            latest[attempt.file] = [attempt]
            files.append(latest[attempt.file])
        attempts.append(attempt)
    draft.inferred.append(
        f"{counted(len(attempts), 'attempt')} are at {counted(len(files), 'file')}, on "
        f"{counted(len({attempt.link for attempt in attempts}), 'link')}. A file arrives when its "
        "first attempt starts, since the log does not show the wait before that."
    )
    if repeated := len(messages) - len(attempts):
        draft.left_out.append(f"Messages that repeat another: {repeated:,}.")
    if again := len(files) - len(latest):
        draft.inferred.append(f"Copies of a file that had arrived count as new files: {again:,}.")
    if moved := sum(any(each.link != file[0].link for each in file) for file in files if file[1:]):
        draft.left_out.append(
            f"The change of source between the attempts at {counted(moved, 'file')}."
        )
    return attempts, files


def _write_arrivals(draft: Draft, files: list[File]) -> str:
    """Returns the name of their entry."""
    sizes = [next((a.size for a in reversed(file) if a.size is not None), None) for file in files]
    rows = (
        (_seconds(file[0].start - (draft.origin or 0)), *file[0].link, size)
        for file, size in zip(files, sizes, strict=True)
    )
    trace = draft.rows("files", ("time (s)", "source", "destination", "size"), rows)
    entry: dict[str, object] = {"name": "files", "trace": trace, "publish": False}
    if unknown := sizes.count(None):
        known = [size for size in sizes if size is not None]
        if known:
            entry["size"] = spell_size(median_low(known))
        taken = f"the median, {entry['size']}" if known else "the default"
        draft.inferred.append(f"Files of unknown size take {taken}: {unknown:,}.")
    comment = f"Each file's arrival, link and size. Time 0 is {_date(draft.origin or 0)} UTC."
    return draft.add("transfers", entry, comment)


def _write_outages(draft: Draft, outages: list[LoggedOutage]) -> None:
    described = []
    for outage in outages:
        source, destination = outage.target
        where = f"from {source}" if destination == "*" else f"to {destination}"
        if "*" not in outage.target:
            where = f"from {source} {where}"
        failures = outage.failures
        at = (outage.start - (draft.origin or 0)) // SECOND * SECOND
        duration = math.ceil((outage.end - (draft.origin or 0) - at) / SECOND) * SECOND
        fault = {
            "name": "outage",
            "target": f"{source}->{destination}",
            "at": spell_duration(at),
            "duration": spell_duration(duration),
            "error": _commonest(Counter(attempt.error for attempt in failures))[0],
        }
        if delay := round(median(each.end - each.start for each in failures) / SECOND) * SECOND:
            fault["delay"] = spell_duration(delay)
        comment = (
            f"From {_date(outage.start)} UTC, {len(failures):,} of {len(outage.attempts):,} "
            f"attempts {where} failed."
        )
        draft.add("faults", fault, comment, {"delay": "how long an attempt took to fail"})
        described.append(f"{where} for {show_duration(duration)} from {_date(outage.start)}")
    found = f"{counted(len(outages), 'outage')}: {listed(described, _MOST_LISTED)}."
    draft.inferred.append(found if outages else "No outage: no failures cluster beyond chance.")
    if passed := sum(len(outage.attempts) - len(outage.failures) for outage in outages):
        draft.left_out.append(f"Successes within outages, where the scenario has none: {passed:,}.")


def _write_bad_files(
    draft: Draft, entry: str, files: list[File], background: list[LoggedAttempt], policy: Policy
) -> list[LoggedAttempt]:
    """Finds files that no retry would have saved. Returns the background without their attempts."""
    if (limit := policy.max_attempts or 1) == 1:
        return background
    tried = Counter(attempt.link for attempt in background if attempt.number == 1)
    failed = Counter(
        attempt.link
        for attempt in background
        if attempt.number == 1 and attempt.error and attempt.error not in policy.permanent
    )
    by_chance = sum(count * (failed[link] / count) ** limit for link, count in tried.items())
    unexplained = {id(attempt) for attempt in background if attempt.error}
    lost = [file for file in files if len(file) >= limit and unexplained.issuperset(map(id, file))]
    if len(lost) <= by_chance + 4 * math.sqrt(by_chance) + 3:
        return background
    lost.sort(key=lambda file: len({attempt.error for attempt in file}))
    bad = lost[: round(len(lost) - by_chance)]
    rate = float(f"{len(bad) / tried.total():.3g}")
    error = _commonest(Counter(file[-1].error for file in bad))[0]
    about = (
        f"{len(lost):,} files failed every attempt outside any outage, where chance explains "
        f"{by_chance:,.0f}. So {percent(rate)} of files are taken to fail always."
    )
    fault = {"name": "bad-files", "kind": "poison", "target": entry, "rate": rate, "error": error}
    draft.add("faults", fault, about)
    draft.inferred.append(about)
    theirs = {id(attempt) for file in bad for attempt in file}
    return [attempt for attempt in background if id(attempt) not in theirs]


def _write_background(
    draft: Draft, background: list[LoggedAttempt], attempts: list[LoggedAttempt]
) -> None:
    if background:
        rows = ((*each.link, _seconds(each.end - each.start), each.error) for each in background)
        samples = draft.rows("attempts", ("source", "destination", "duration", "error"), rows)
        errors = Counter(attempt.error for attempt in background if attempt.error)
        rate = errors.total() / len(background)
        comment = f"Durations and errors by link, outside the faults above: {percent(rate)} fail."
        draft.set("grid.fts.samples", samples, comment)
        common = [f"{error!r} ({errors[error]:,})" for error in _commonest(errors)]
        draft.inferred.append(
            f"Otherwise {percent(rate)} of attempts fail"
            + (f", with {listed(common, 3)}." if common else ".")
        )
        if unseen := {each.link for each in attempts} - {each.link for each in background}:
            usual = median_low(attempt.end - attempt.start for attempt in background)
            comment = (
                f"for {listed(sorted(link_name(*link) for link in unseen), 3)}, with no samples"
            )
            draft.set("grid.fts.duration", spell_duration(usual), comment)
            draft.set("grid.fts.failure_rate", float(f"{rate:.3g}"), "for the same links")
    if (most := _most_in_flight(attempts)) > FtsSettings().slots_per_link:
        draft.set("grid.fts.slots_per_link", most, "the most that one link had in flight")


def _most_in_flight(attempts: list[LoggedAttempt]) -> int:
    ends: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    most = 0
    for attempt in attempts:
        flying = ends[attempt.link]
        while flying and flying[0] <= attempt.start:
            heappop(flying)
        heappush(flying, attempt.end)
        most = max(most, len(flying))
    return most


def _write_policy(draft: Draft, policy: Policy, files: list[File]) -> None:
    draft.inferred += _write_waits(draft, policy)
    most = max(map(len, files))
    if limit := policy.max_attempts:
        draft.set("retry.transfer.max_attempts", limit, "after which most files were given up")
        draft.inferred.append(f"A file gets {counted(limit, 'attempt')}.")
        if beyond := sum(len(file) > limit for file in files):
            draft.left_out.append(
                f"The further attempts at {counted(beyond, 'file')}, up to {most}."
            )
    else:
        limit = max(most, RetryPolicy().max_attempts)
        unknown = f"no file ran out of attempts, and one had {most}"
        draft.set("retry.transfer.max_attempts", limit, f"a guess: {unknown}")
        draft.inferred.append(f"retry.transfer.max_attempts = {limit} is a guess: {unknown}.")

    usual = load_scenario({"extends": draft.presets}).scenario.table_of(Reporter).permanent_errors
    phrases = [*usual, *(error for error in policy.permanent if not mentions(error, usual))]
    kept = [each for each in phrases if not any(mentions(e, [each]) for e in policy.retried)]
    if kept != list(usual):
        draft.set("daemons.reporter.permanent_errors", kept, "Without those that were retried.")
    if policy.permanent:
        draft.inferred.append(
            f"Never retried: {listed(map(repr, policy.permanent), _MOST_LISTED)}."
        )
    if retried := [error for error in policy.permanent if not mentions(error, kept)]:
        draft.left_out.append(
            f"That {listed(map(repr, retried))} was not retried, as a longer text with it was."
        )

    included = "the log's times include its delay"
    for daemon in ("asynch_transfer", "fts_monitor", "reporter"):
        draft.set(f"daemons.{daemon}.interval", "1s", included)
    draft.set("daemons.fts_monitor.timeout", "never", "the log's timeouts are among its errors")
    interval = max(SECOND, round(2 * policy.lateness / SECOND) * SECOND)
    late = f"retries began about {show_duration(policy.lateness)} after their wait"
    draft.set(
        "daemons.retry_manager.interval",
        spell_duration(interval),
        late if policy.gaps else included,
    )


def _write_waits(draft: Draft, policy: Policy) -> Iterator[str]:
    if not policy.gaps:
        yield "No file was retried, so retry.transfer.cooloff keeps its default."
        return
    keys = policy.keys()
    seen = listed((show_duration(gaps.usual) for gaps in policy.gaps), _MOST_LISTED)
    for place, (key, value) in enumerate(keys.items()):
        draft.set(f"retry.transfer.{key}", value, "" if place else f"the median gaps were {seen}")
    spelled = ", ".join(f"{key} = {value}" for key, value in keys.items())
    yield f"Retries came after {seen} (medians), which gives {spelled}."
    if policy.lateness >= SECOND:
        yield f"The remaining {show_duration(policy.lateness)} is taken to be polling."
    if others := policy.curves()[1:]:
        yield f"The backoff could also be {listed(others, conjunction='or')}."


def _write_figures(
    draft: Draft, files: list[File], attempts: list[LoggedAttempt], policy: Policy
) -> None:
    failed = [file for file in files if file[-1].error]
    waiting = sum(map(policy.awaits_retry, failed))
    if waiting:
        draft.left_out.append(
            f"The outcome of {counted(waiting, 'file')} still awaiting a retry at the log's end. "
            "The measured figures do not count them as lost, and a run plays them out."
        )
    lost = len(failed) - waiting
    draft.figures |= {
        "file.count": len(files),
        "file.lost": lost,
        "file.lost.share": lost / len(files),
        "transfer.attempts.mean": fmean(map(len, files)),
        "transfer.attempts.max": max(map(len, files)),
        "fts.submissions": len(attempts),
        "fts.submissions.peak": peak([attempt.start for attempt in attempts]),
    }
    latencies = sorted((f[-1].end - f[0].start) / SECOND for f in files if not f[-1].error)
    for how in ("mean", "p50", "p95", "p99"):
        if (value := statistic(how, latencies)) is not None:
            draft.figures[f"file.latency.{how}"] = value


def _seconds(time: int) -> str:
    return f"{time / SECOND:.3f}".rstrip("0").rstrip(".")


def _date(time: int) -> str:
    return f"{datetime.fromtimestamp(time // SECOND, UTC):%Y-%m-%d %H:%M}"
