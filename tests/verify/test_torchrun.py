"""The commands and the pytest plugin on torchrun's own ranks. A node is one launcher on 127.0.0.1."""

import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from kernvet.verify.ranks.torchrun.channel import LOOPBACK, Listener, call

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="processes are found through /proc")

KERNELS = """
    ONE_SIZE = {"q_len": [12], "kv_len": [12], "batch": [1], "heads": [1], "head_dim": [8], "value_dim": [8]}
    FEW = dict(SMALL, sizes=ONE_SIZE)
    CP = dict(FEW, partition="contiguous", backward=False)

    def gathered(q, k, v, group):
        open(f"ran-{group.rank()}-{os.getenv('LOCAL_RANK')}-{os.getenv('GROUP_RANK')}", "w").close()
        shares = [torch.cat([k, v], -1) for _ in range(group.size())]
        dist.all_gather(shares, torch.cat([k, v], -1), group=group)
        return attend(q, *torch.cat(shares, 1).chunk(2, -1))

    @kernel("attention", **CP)
    def segfaults(q, k, v, *, group):
        if group.rank() == 2:
            os.kill(os.getpid(), signal.SIGSEGV)
        return gathered(q, k, v, group)

    @kernel("attention", **CP)
    def deadlocks(q, k, v, *, group):
        out = gathered(q, k, v, group)
        if group.rank() == 2:
            dist.barrier(group)
        return out

    @kernel("attention", **dict(CP, sizes=ONE_SIZE | {"ranks": [2, 3]}))
    def wrong(q, k, v, *, group):
        return gathered(q, k, v, group) + (group.rank() == 1)

    @kernel("attention", **CP)
    def right(q, k, v, *, group):
        return gathered(q, k, v, group)

    @kernel("attention", **FEW)
    def single(q, k, v):
        return attend(q, k, v)
"""
STUCK = """
    @kernel("attention", **dict(CP, sizes=ONE_SIZE | {"ranks": [2]}))
    def stuck(q, k, v, *, group):
        open(f"stuck-{group.rank()}-{os.getppid()}", "w").close()
        time.sleep(3600)
"""


def processes_of(folder):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found += [int(entry.name)] * (f"TMPDIR={folder}\0".encode() in (entry / "environ").read_bytes())
    return found


@pytest.fixture
def torchrun(tmp_path):
    """Starts a launcher for each count of processes. Afterwards nothing may be left but torchrun's own log folders."""
    (temporary := tmp_path / "tmp").mkdir()
    launchers = []

    def start(counts, *command):
        with socket.create_server((LOOPBACK, 0)) as probe:
            meeting = [
                f"--nnodes={len(counts)}",
                f"--master-addr={LOOPBACK}",
                f"--master-port={probe.getsockname()[1]}",
            ]
        for node, count in enumerate(counts):
            flags = [*meeting, f"--node-rank={node}", f"--nproc-per-node={count}"]
            with open(f"out-{node}", "w") as out, open(f"err-{node}", "w") as err:
                launchers.append(
                    subprocess.Popen(
                        [sys.executable, "-m", "torch.distributed.run", *flags, "-m", *command],
                        stdout=out,
                        stderr=err,
                        env=os.environ | {"TMPDIR": str(temporary)},
                    )
                )
        return launchers

    yield start
    deadline = time.monotonic() + 60
    while (left := processes_of(temporary)) and time.monotonic() < deadline:
        time.sleep(0.1)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert not left
    assert not [x.name for x in temporary.iterdir() if not x.name.startswith(("torchelastic", "torchinductor"))]


def statuses(launchers):
    return [launcher.wait(900) for launcher in launchers]


@pytest.mark.long
def test_two_nodes_give_one_report_and_outlive_crashes_and_hangs(torchrun, kernel_file):
    command = ["kernvet.verify", "check", kernel_file(KERNELS), "--cases=2", "-x", "--json=report.json"]
    assert statuses(torchrun([1, 2], *command)) == [1, 1]
    kernels = {x["name"]: x for x in json.loads(Path("report.json").read_text())["kernels"]}
    assert [x["verdict"] for x in kernels.values()] == ["fail", "fail", "fail", "pass", "pass"]
    assert list(kernels["right"]["ranks"]) == ["1", "2", "3"]
    assert {x.name for x in Path().glob("ran-*")} == {"ran-0-0-0", "ran-1-0-1", "ran-2-1-1"}
    (crash,), (hang,), (wrong,) = (kernels[name]["failures"] for name in ("segfaults", "deadlocks", "wrong"))
    assert "on rank 2, the process crashed: it was killed by SIGSEGV" in crash["message"]
    assert "rank 2 is in barrier #2 (mine.py:" in hang["message"] and "ranks 0 and 1 have returned" in hang["message"]
    assert wrong["case"]["sizes"]["ranks"] == 2 and Path(wrong["replay"]).is_file()
    report = Path("out-0").read_text()
    assert report.count("right: pass") == 1 and "in segfaults" in report and not Path("out-1").read_text()


@pytest.mark.long
def test_pytest_runs_kernels_once_and_other_tests_on_every_rank(torchrun, kernel_file):
    more = """
    import pytest

    del segfaults, deadlocks

    @pytest.mark.kernvet(ranks=4)
    @kernel("attention", **CP)
    def greedy(q, k, v, *, group): ...

    def test_plain():
        open(f"plain-{os.environ['RANK']}", "w").close()
    """
    file = kernel_file(KERNELS + more, "test_mine.py")
    assert statuses(torchrun([1, 1], "pytest", file, "--kernvet-cases=1", "--junitxml=tests.xml")) == [1, 1]
    report = Path("out-0").read_text()
    assert "2 failed, 3 passed" in report and "4 ranks were asked for, but torchrun started 2" in report
    assert not Path("out-1").read_text() and 'tests="5"' in Path("tests.xml").read_text()
    assert all(Path(name).exists() for name in ("plain-0", "plain-1", "ran-1-0-1"))


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_the_users_own_collectives_do_not_wait_for_a_kernel(torchrun, kernel_file, fails):
    source = f"""
    import datetime

    def test_before():
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=4))

    @kernel("attention", setup=lambda: time.sleep(5), **SMALL)
    def lengthy(q, k, v):
        return attend(q, k, v) + {fails}

    def test_after():
        dist.all_reduce(torch.ones(1))
        open(f"reduced-{{dist.get_rank()}}", "w").close()
    """
    assert statuses(torchrun([2], "pytest", kernel_file(source, "test_mine.py"), "--kernvet-cases=1", "-x")) == [fails]
    assert ("1 failed in" if fails else "3 passed in") in Path("out-0").read_text()
    assert len(list(Path().glob("reduced-*"))) == (0 if fails else 2)


@pytest.mark.slow
@pytest.mark.parametrize("blow", ["rank", "driver", "Ctrl-C", "launcher"])
def test_a_kill_leaves_the_failures_so_far_and_nothing_else(torchrun, kernel_file, blow):
    file = kernel_file(KERNELS + STUCK)
    launchers = torchrun(
        [1, 1], "kernvet.verify", "check", f"{file}:wrong", f"{file}:stuck", "-x", "--json=report.json"
    )
    while len(flags := sorted(Path().glob("stuck-*"))) < 2:
        assert launchers[0].poll() is None, Path("err-0").read_text()
        time.sleep(0.1)
    stats = (Path(f"/proc/{flag.name.split('-')[2]}/stat").read_text() for flag in flags)
    driver, rank = (int(stat.rpartition(")")[2].split()[1]) for stat in stats)  # the fork servers' parents
    pid = {"driver": driver, "rank": rank}.get(blow, launchers[0].pid)
    os.kill(pid, signal.SIGINT if blow == "Ctrl-C" else signal.SIGKILL)
    assert all(statuses(launchers)) and list(Path(".kernvet").glob("wrong-*.json"))
    if blow in ("rank", "Ctrl-C"):
        assert [x["verdict"] for x in json.loads(Path("report.json").read_text())["kernels"]] == ["fail", "skipped"]
    assert ("torchrun's rank 1 was ended" in Path("out-0").read_text()) == (blow == "rank")
    assert ("rank 0 ended without a report" in Path("err-1").read_text()) == (blow == "driver")


@pytest.mark.slow
@pytest.mark.parametrize(("command", "status"), [("fuzz", 0), ("replay", 1)])
def test_fuzz_and_replay_on_one_node(torchrun, kernel_file, cli, command, status):
    file = kernel_file(KERNELS)
    arguments = [f"{file}:right", "--cases=5"]
    if command == "replay":
        cli("check", f"{file}:wrong", "-x")
        arguments = Path(".kernvet").glob("wrong-*.json")
    assert statuses(torchrun([2], "kernvet.verify", command, *arguments)) == [status]
    assert Path("out-0").read_text().count("Add -v for details") == 1


def test_somebody_elses_distributed_tests_are_left_alone():
    Path("test_theirs.py").write_text("import sys\ndef test_it(): assert 'torch' not in sys.modules")
    names = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}
    environment = os.environ | names | {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": "0"}
    result = subprocess.run([sys.executable, "-m", "pytest"], env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "test session starts" in result.stdout and "1 passed" in result.stdout


def test_only_a_caller_with_the_key_is_heard():
    class Trap:
        def __reduce__(self):
            return os.mkdir, (os.path.abspath("unpickled"),)

    with (
        contextlib.closing(Listener(loopback=True)) as listener,
        socket.create_connection((LOOPBACK, listener.port)),
    ):  # silent
        with pytest.raises(AuthenticationError):
            call(LOOPBACK, listener.port, b"a guess", 1)
        with Connection(socket.create_connection((LOOPBACK, listener.port)).detach()) as stranger:
            stranger.send_bytes(pickle.dumps(Trap()))
            with pytest.raises((EOFError, OSError)):
                while True:
                    stranger.recv_bytes()
        with call(LOOPBACK, listener.port, listener.key, 2) as ours:
            rank, theirs = listener.next(60)
            ours.send("hello")
            assert (listener.host, rank, theirs.recv(), listener.next(0)) == (LOOPBACK, 2, "hello", None)
    assert not Path("unpickled").exists()
