"""The pool's loop on a simulated cluster, where hours pass at once. A task is the number of seconds that it takes."""

import pickle
from collections import Counter, deque
from contextlib import ExitStack
from unittest import mock

import pytest

from benchmarks.simulation.clock import Clock
from benchmarks.simulation.nodes import CALM, Conditions, SimulatedCluster
from flobject_scale.cluster import actors
from flobject_scale.cluster.worker import UnusableGpuError, WorkerProcess
from flobject_scale.errors import FlobjectError
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings


class Rig:
    """A pool on such a cluster. Each result is the task, the node that ran it, and whether that was on a GPU."""

    def __init__(self, stack, cpus, settings=None, workers=None, verdicts=None, **conditions):
        self.clock = Clock()
        self.slow_once = set()  # tasks whose first attempt takes an hour
        self.verdicts = verdicts or {}  # by node
        conditions = Conditions(**CALM | {"cpus_a_node": 4, "start_seconds": 2} | conditions)
        self.cluster = SimulatedCluster(self.clock, cpus, conditions, self._perform, self._verdict)
        stack.enter_context(self.clock.in_force())
        stack.enter_context(mock.patch.object(actors, "Connection", return_value=self.cluster))
        pool = actors.RayPool(workers, None, Settings.of(settings or {}), Progress(), lambda: bool)
        self.pool = stack.enter_context(pool)

    def _perform(self, function, task, actor):
        seconds = pickle.loads(task)
        result = pickle.dumps((seconds, actor.node.name, "GPU" in actor.resources))
        if seconds < 0:
            result = FlobjectError("a bad task")
        taken = 3600 if seconds in self.slow_once else abs(seconds)
        self.slow_once.discard(seconds)
        return "task", result, taken

    def _verdict(self, check, actor):
        verdict = self.verdicts.get(actor.node.name)
        return None if isinstance(verdict, UnusableGpuError) and "GPU" not in actor.resources else verdict

    def run(self, tasks):
        return list(self.pool.map(abs, tasks))

    @property
    def busy_share(self):
        cpus = sum(node["CPU"] for node in self.cluster.nodes().values())
        return self.cluster.busy_seconds.total() / cpus / self.clock.now()


@pytest.fixture
def rig():
    with ExitStack() as stack:
        yield lambda *arguments, **options: Rig(stack, *arguments, **options)


def nodes_in(results):
    return {node for _, node, _ in results}


@pytest.mark.parametrize("seed", range(4))
def test_each_task_gives_one_result_whatever_is_lost_or_slow(rig, seed):
    stormy = rig(32, node_hours=0.3 + 0.1 * seed, straggling_tasks=0.05, slow_nodes=0.3)
    tasks = [30 + number / 100 for number in range(1000)]
    results = stormy.run(tasks)
    assert stormy.cluster.lost_nodes > 0
    assert sorted(seconds for seconds, _, _ in results) == tasks


def test_workers_go_on_with_the_outer_queue_beside_an_inner_stage(rig):
    calm = rig(8)
    inner = []
    for _ in calm.pool.waves(abs, deque([10] * 400)):
        inner = inner or calm.run([200])
    assert calm.busy_share > 0.9


def test_an_outer_queue_is_not_run_far_ahead_of_its_commits(rig):
    calm = rig(8)
    waves = calm.pool.waves(abs, deque([100] * 1000))
    next(waves)
    calm.run([5000])
    assert 20 < len(next(waves)) < 50


def test_results_that_have_piled_up_come_in_waves_of_a_bounded_size(rig, monkeypatch):
    monkeypatch.setattr(actors, "_WAVE_BYTES", 200)
    calm = rig(8)
    waves = calm.pool.waves(abs, deque([10] * 100))
    first = next(waves)
    calm.run([200])
    sizes = [len(wave) for wave in waves]
    assert max(sizes) < 10
    assert len(first) + sum(sizes) == 100


def test_an_inner_stage_gets_larger_workers_on_a_full_cluster(rig):
    full = rig(8, {"cluster.worker_gb": 1}, bytes_a_cpu=1e9)
    waves = full.pool.waves(abs, deque([10] * 1000))
    next(waves)
    with full.pool.reserving(3 * 10**9):
        full.run([1])
    assert full.clock.now() < 60


def test_an_outer_tasks_error_waits_for_its_own_loop(rig):
    calm = rig(2)
    waves = calm.pool.waves(abs, deque([1, -5]))
    next(waves)
    assert len(calm.run([20])) == 1
    with pytest.raises(FlobjectError, match="a bad task"):
        next(waves)


@pytest.mark.parametrize(("backup_seconds", "is_quick"), [(10, True), (0, False)])
def test_a_straggler_gets_a_backup(rig, backup_seconds, is_quick):
    calm = rig(8, {"faults.backup_seconds": backup_seconds})
    calm.slow_once = {21}
    assert len(calm.run([20] * 15 + [21])) == 16
    assert (calm.clock.now() < 200) == is_quick
    assert calm.pool.has_repeated_tasks == is_quick


def test_a_lost_node_costs_a_task_one_attempt_however_many_idle_workers_it_had(rig):
    large = rig(32, cpus_a_node=16)
    [first_node, _] = large.cluster.nodes()
    large.run([1] * 32)
    large.cluster.lose_node(first_node)
    assert first_node not in nodes_in(large.run([1]))


def test_a_task_outlives_the_idle_workers_of_a_node_that_ray_still_lists(rig):
    large = rig(32, cpus_a_node=16)
    large.run([1] * 32)
    for actor in large.cluster._nodes["node-0"].actors:
        actor.is_dead = True
    assert nodes_in(large.run([1])) == {"node-1"}


def test_losing_the_only_node_while_its_workers_start_is_no_broken_installation(rig):
    single = rig(16, workers=16, cpus_a_node=16)
    single.cluster.lose_node("node-0")
    assert len(single.run([1] * 16)) == 16


def test_a_larger_node_is_asked_for_if_none_has_the_usual_reservation(rig):
    small = rig(4, {"cluster.worker_gb": 20})
    with mock.patch.object(small.cluster, "start", wraps=small.cluster.start) as start:
        small.run([10] * 4)
    assert 20e9 in {call.args[0]["memory"] for call in start.call_args_list}


def test_kept_workers_get_room_beside_an_outer_queue(rig):
    full = rig(8, {"cluster.worker_gb": 1}, bytes_a_cpu=1e9)
    waves = full.pool.waves(abs, deque([10] * 1000))
    next(waves)
    with full.pool.keeping(1, 3 * 10**9):
        assert full.clock.now() < 60


def test_any_error_in_a_check_is_a_verdict_on_the_node():
    _, verdict = WorkerProcess.__new__(WorkerProcess).check(lambda: 1 / 0)  # with no limits on this process
    assert "ZeroDivisionError" in str(verdict)


def test_a_node_that_fails_its_check_costs_only_itself(rig, capsys):
    mixed = rig(8, verdicts={"node-0": FlobjectError("node a: no keys")})
    assert nodes_in(mixed.run([10] * 20)) == {"node-1"}
    assert capsys.readouterr().err.count("no keys") == 1


def test_the_job_ends_if_every_node_fails_its_check(rig):
    unfit = rig(8, verdicts=dict.fromkeys(["node-0", "node-1"], FlobjectError("node a: no keys")))
    with pytest.raises(FlobjectError, match="no keys"):
        unfit.run([10])


def test_cpu_workers_go_on_beside_gpu_workers(rig):
    mixed = rig(16)
    gpu_node = mixed.cluster.add_node(8, gpus=1)
    with mixed.pool.on_gpus():
        results = mixed.run([100] * 240)
    places = Counter((node == gpu_node, is_on_gpu) for _, node, is_on_gpu in results)
    assert places[True, True] == pytest.approx(40, abs=4)
    assert places[True, False] == pytest.approx(40, abs=4)  # four of its eight CPUs feed the GPU
    assert places[False, False] == pytest.approx(160, abs=8)


def test_an_unusable_gpu_leaves_its_nodes_cpus_at_work(rig):
    broken = rig(4, gpus_a_node=1, verdicts={"node-0": UnusableGpuError("node a: no driver")})
    with broken.pool.on_gpus():
        results = broken.run([100] * 40)
    assert not any(is_on_gpu for _, _, is_on_gpu in results)
    assert broken.busy_share > 0.95


def test_a_users_code_gets_only_gpus_and_any_gpu(rig):
    foreign = rig(4, gpus_a_node=1, verdicts={"node-0": UnusableGpuError("node a: no torch")})
    with foreign.pool.on_gpus(0.5):
        assert all(is_on_gpu for _, _, is_on_gpu in foreign.run([10] * 20))


def test_no_more_tasks_run_at_once_than_workers_allows(rig):
    capped = rig(16, workers=3, gpus_a_node=1)
    with capped.pool.on_gpus():
        capped.run([100] * 30)
    assert capped.clock.now() >= 1000


def test_a_spare_takes_over_a_kept_workers_slow_task_and_no_other_task_moves(rig):
    calm = rig(8, cpus_a_node=1)
    tasks = [1, 2, 3, 4]
    assert calm.pool.ready == 8
    with calm.pool.keeping(4, 0):
        before = sorted(calm.run(tasks))
        calm.slow_once.add(2)
        during = sorted(calm.run(tasks))
        after = sorted(calm.run(tasks))
    assert calm.clock.now() < 60
    assert [old == new for old, new in zip(before, during, strict=True)] == [True, False, True, True]
    assert after == during
