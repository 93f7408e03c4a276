"""A fault at each step of a query. No answer leaves unpaid, no budget is overspent, and the proxy recovers.

Two proxies share a ledger on a source whose default is synchronous_commit = off. The first reaches it through
a tap, which sets off the fault as the chosen request or reply passes.
"""

import itertools
import os
import random
import socket
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import psycopg
import pytest

from pgveil.proxy.wire import messages as wire
from pgveil.sql.migrate import migrate
from support.programs import require_program
from support.proxy import Deployment, Proxy, eventually
from support.raw import Raw
from support.source import PASSWORD, run_source_server
from support.tap import Tap

FAULTS = ["kill_proxy", "kill_stage", "kill_source", "cut_connections", "fill_disk", "drop_client"]
STEPS = [*itertools.product(["charge", "read", "store"], ["request", "reply"]), ("answer", "reply")]
FULL_ROUNDS = 5
PATIENCE = 60
_markers = itertools.count(700_000_001)
_CHARGES_OF = "SELECT rho FROM pgveil.statements WHERE analyst = %s"


def is_whole(charge, ceiling):
    return charge == pytest.approx(ceiling)


def question(marker):
    """The alias reaches the source only in the charge. The answer is too long for the sockets to hold."""
    return f"""SELECT n AS asked, repeat('x', 100000) FROM generate_series(1, 200),
               (SELECT count(*) AS n FROM staff WHERE pay < {marker}) private"""


def step_of(request, marker):
    if b"%d" % marker in request:
        return "charge" if b"asked" in request else "read" if b"staff" in request else None
    return "store" if b'[[["' in request else None


class Rig:
    def __init__(self, server, stack):
        self.server, self.tap = server, stack.enter_context(Tap(server.cluster.port))
        with server.connect("postgres") as steward:
            steward.execute("SET synchronous_commit = on")
            migrate(steward)
            steward.execute("CREATE TABLE staff AS SELECT generate_series(1, 100) AS pay")
            steward.execute("SELECT pgveil.protect_rows('staff'), pgveil.configure('total_epsilon', '1e9')")
            self.rich = Deployment(server, "postgres", steward).create_analyst("1e6")
        self.proxies = [self._start_tapped(), Proxy(server.url("postgres"))]
        stack.enter_context(self.proxies[1])
        stack.callback(lambda: self.proxies[0].__exit__())  # Whichever is the first by then.
        self.answered, self.read = set(), set()
        self.analysts = []

    def _start_tapped(self):
        return Proxy(
            self.server.url("postgres").replace(f":{self.server.cluster.port}/", f":{self.tap.port}/")
        )

    def steward(self, sql, *parameters):
        def attempt():
            with suppress(psycopg.OperationalError), self.server.connect("postgres") as connection:
                connection.execute("SET synchronous_commit = on")
                return [connection.execute(sql, parameters).fetchall()]

        return eventually(attempt, PATIENCE)[0]

    def connect(self, proxy, analyst, settings=""):
        url = f"postgresql://{analyst}:{PASSWORD}@127.0.0.1:{proxy.port}/postgres"
        return psycopg.connect(url, autocommit=True, options=f"-c pgveil.epsilon=1 {settings}")

    def ask(self, proxy, analyst):
        """The SQLSTATE, if there is no answer."""
        marker = next(_markers)
        try:
            with self.connect(proxy, analyst) as connection:
                connection.execute(f"SELECT count(*) FROM staff WHERE pay < {marker}")
        except psycopg.Error as error:
            return error.sqlstate or "lost"
        self.answered.add(marker)
        return None

    def suffer(self, fault, step):
        """One query with a fault, by an analyst who can pay for one. Says whether any row arrived."""
        analyst, marker, struck = f"victim{next(_markers)}", next(_markers), threading.Event()
        self.steward("SELECT pgveil.create_analyst(%s, %s, 1)", analyst, PASSWORD)
        self.analysts.append(analyst)

        def strike():
            if not struck.is_set():
                getattr(self, fault)()
                struck.set()

        def on_request(request):
            if (passing := step_of(request, marker)) == "read":
                self.read.add(marker)
            if (passing, "request") == step:
                strike()
            return strike if (passing, "reply") == step else None

        if fault == "kill_source":
            self.hold_back_wal()
        with Raw.taking_over(self.connect(self.proxies[0], analyst)) as self.client:
            self.tap.on_request = on_request
            self.client.send(wire.query(question(marker).encode()))
            for message in iter(self.client.receive, b""):
                if message[:1] == b"D":
                    self.answered.add(marker)
                    if step[0] == "answer":
                        strike()
                elif message[:1] == b"Z":
                    break
            assert struck.wait(PATIENCE), f"the query never came to {step}"
        self._recover(fault)
        with ThreadPoolExecutor() as pool:  # Whatever is left of the budget, four race for it.
            raced = set(pool.map(lambda proxy: self._ask_until_decided(proxy, analyst), self.proxies * 2))
        assert "53400" in raced
        return marker in self.answered

    def interrupt(self, fault, step):
        """One cheap statement with a target. Gives what is wrong in the ledger, and the share it kept."""
        analyst, marker, struck = f"victim{next(_markers)}", next(_markers), threading.Event()
        self.steward("SELECT pgveil.create_analyst(%s, %s, 4)", analyst, PASSWORD)
        ((ceiling,),) = self.steward("SELECT pgveil.rho(1, delta) FROM pgveil.settings")
        charged = {}  # As each step's request passes.

        def net():
            return sum(rho for (rho,) in self.steward(_CHARGES_OF, analyst))

        def strike():
            if fault and not struck.is_set():
                getattr(self, fault)()
            struck.set()

        def on_request(request):
            if passing := step_of(request, marker):
                charged.setdefault(passing, net())
            if (passing, "request") == step:
                strike()
            return strike if (passing, "reply") == step else None

        if fault == "kill_source":
            self.hold_back_wal()
        with self.connect(self.proxies[0], analyst, "-c pgveil.target_error=0.5") as connection:
            self.tap.on_request = on_request
            with suppress(psycopg.Error):
                connection.execute(f"SELECT count(*) AS asked FROM staff WHERE pay < {marker}")
            assert struck.wait(PATIENCE), f"the query never came to {step}"
        self.tap.on_request = lambda _: None
        self._recover(fault)
        kept, findings = net(), []
        if any(not is_whole(charged[each], ceiling) for each in charged.keys() - {"charge"}):
            findings.append("the ceiling was not reserved from before the read until the settlement")
        if "read" in charged and "store" not in charged and not is_whole(kept, ceiling):
            findings.append("a statement that failed did not keep its ceiling")
        if "store" in charged and not 0 < kept <= charged["store"]:
            findings.append("a settlement took more than was reserved, or left nothing")
        return findings, kept / ceiling

    def _ask_until_decided(self, proxy, analyst):
        """A pool finds that a connection has died only by using it."""
        return eventually(lambda: {self.ask(proxy, analyst)} & {None, "53400"}, PATIENCE).pop()

    def _recover(self, fault):
        if fault == "kill_proxy":
            self.proxies[0].__exit__()
            self.proxies[0] = self._start_tapped()
        if fault == "fill_disk":
            self._limit_files("unlimited")
        for proxy in self.proxies:
            eventually(lambda proxy=proxy: self.ask(proxy, self.rich) is None, PATIENCE)

    def violations(self):
        ledger = self.steward("SELECT analyst, substring(query FROM '7\\d{8}')::int FROM pgveil.ledger")
        paid, charges = {marker for _, marker in ledger}, Counter(analyst for analyst, _ in ledger)
        found = [f"{marker} was answered without a charge" for marker in self.answered - paid]
        found += [f"{marker} was read without a charge" for marker in self.read - paid]
        found += [f"{name} has {charges[name]} charges" for name in self.analysts if charges[name] != 1]
        ((verifies, *_),) = self.steward("SELECT * FROM pgveil.verify_ledger()")
        return found + ["the ledger does not verify"] * (not verifies)

    def kill_proxy(self):
        self.proxies[0].process.kill()
        self.proxies[0].process.wait()

    def kill_stage(self):
        family = psutil.Process(self.proxies[0].process.pid).children(recursive=True)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                if process.name() == "postgres":
                    process.kill()

    def kill_source(self):
        """The server then ends all its processes, loses its memory, and recovers from what is on disk."""
        others = self._source_processes()
        self._wal_writer.kill()
        for process in others:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def cut_connections(self):
        self.tap.cut()

    def fill_disk(self):
        """Every write to a file fails, in each of the source's running processes."""
        self._limit_files(0)

    def drop_client(self):
        self.client.socket.shutdown(socket.SHUT_RDWR)

    def _limit_files(self, size):
        """A process's limits are for its own user to set, and under root the server runs as another."""
        owner = self.server.cluster.folder.stat()
        user = {"user": owner.st_uid, "group": owner.st_gid} if os.geteuid() == 0 else {}
        for process in self._source_processes():
            command = [require_program("prlimit"), f"--pid={process.pid}", f"--fsize={size}:"]
            subprocess.run(command, capture_output=True, **user)  # It may have ended since.

    def _source_processes(self):
        postmaster = (self.server.cluster.folder / "data" / "postmaster.pid").read_text().split()[0]
        return psutil.Process(int(postmaster)).children()

    def hold_back_wal(self):
        """Stop the WAL writer while it holds no lock, so that a crash loses all that nobody has flushed."""
        query = "SELECT pid, wait_event FROM pg_stat_activity WHERE backend_type = 'walwriter'"
        ((pid, _),) = eventually(lambda: self.steward(query), PATIENCE)
        self._wal_writer = psutil.Process(pid)

        def stopped_idle():
            self._wal_writer.resume()
            eventually(lambda: self.steward(query) == [(pid, "WalWriterMain")], PATIENCE)
            self._wal_writer.suspend()
            eventually(lambda: self._wal_writer.status() == psutil.STATUS_STOPPED)
            return self.steward(query) == [(pid, "WalWriterMain")]

        eventually(stopped_idle, PATIENCE)


@pytest.fixture
def rig():
    with run_source_server(fsync="off", synchronous_commit="off") as server, ExitStack() as stack:
        yield Rig(server, stack)


def test_faults_leave_no_answer_unpaid_and_no_budget_overspent(rig, full):
    chance = random.Random(1)
    if full:
        plan = list(itertools.product(FAULTS, STEPS)) * FULL_ROUNDS
    else:
        plan = list(zip([*FAULTS, "kill_source"], chance.sample(STEPS, len(STEPS)), strict=True))
    chance.shuffle(plan)
    answers = Counter()
    for fault, step in plan:
        answers[fault] += (answered := rig.suffer(fault, step))
        assert rig.violations() == [], (fault, step)
        if fault == "fill_disk" and step == ("charge", "request"):
            assert not answered, "a charge was written to a full disk"
    assert rig.read, "the tap never saw the source being read"
    print(f"\n{len(plan)} faults. Queries answered in spite of each: {dict(answers)}")


def test_a_charge_that_is_not_flushed_is_caught(rig):
    ((definition,),) = rig.steward("SELECT pg_get_functiondef('pgveil._commit_durably'::regproc)")
    with rig.server.connect("postgres") as steward:
        steward.execute("SET synchronous_commit = on")
        steward.execute(definition.replace("synchronous_commit = on", "synchronous_commit = off"))

    def lost_in_a_crash():
        """The server may flush the log for reasons of its own, hence the repeats."""
        rig.hold_back_wal()
        eventually(lambda: rig.ask(rig.proxies[0], rig.rich) is None, PATIENCE)
        rig.kill_source()
        return any("answered without a charge" in each for each in rig.violations())

    assert any(lost_in_a_crash() for _ in range(3))


def test_a_crash_between_reserving_and_settling_keeps_the_whole_ceiling(rig, full):
    findings, kept = rig.interrupt(None, ("store", "reply"))
    assert findings == []
    assert kept < 0.5, "it settles for too much for a lost reservation to show"
    crashes = ["kill_proxy", "kill_source", "cut_connections"]
    between = [("charge", "reply"), ("read", "reply"), ("read", "request")]
    for fault, step in (
        itertools.product(crashes, STEPS[1:-1]) if full else zip(crashes[::-1], between, strict=True)
    ):
        findings, kept = rig.interrupt(fault, step)
        assert findings == [], (fault, step)
        if step in between:
            assert kept == pytest.approx(1), (fault, step)
    assert rig.steward("SELECT ok FROM pgveil.verify_ledger()") == [(True,)]

    ((sound,),) = rig.steward("SELECT pg_get_functiondef('pgveil.reserve'::regproc)")
    with rig.server.connect("postgres") as steward:
        steward.execute(sound.replace("query, charged_rho, delta,", "query, charged_rho / 100, delta,"))
    findings, _ = rig.interrupt("cut_connections", ("read", "reply"))
    assert "a statement that failed did not keep its ceiling" in findings, "the planted fault went unnoticed"
