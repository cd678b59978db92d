"""Real Lightning and Transformers trainers as peers, each in a process of its own."""

import itertools
import os
import pickle
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import Process, addresses, eventually

from peer.integrations.common import next_step
from peer.text import byte_size

MISSING = [name for name in ("lightning", "transformers", "accelerate", "peft") if not find_spec(name)]
PATIENCE = 900  # seconds: distilgpt2 on a busy machine
pytestmark = [
    pytest.mark.skipif(bool(MISSING), reason=f"needs {', '.join(MISSING)}"),
    pytest.mark.timeout(2 * PATIENCE),
]
both = pytest.mark.parametrize("fit", ["fit_lightning", "fit_transformers"])

MODEL_CACHE = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))  # before HOME is moved
RATE, EPOCH = 0.05, 10  # as in trainers.py


def serve(pipe, cache):
    os.environ["HF_HOME"] = cache
    import trainers

    trainers.serve(pipe)


@pytest.fixture(scope="module")
def server():
    process = Process(serve, (MODEL_CACHE,), {})
    assert process.pipe.poll(PATIENCE) and process.receive() == "ready"
    yield process
    process.kill()


class Script:
    def __init__(self, pid, folder):
        self.pid, self.folder = pid, folder

    def log(self):
        path = self.folder / "log"
        return path.read_text() if path.exists() else ""

    def result(self):
        try:
            eventually((self.folder / "result").exists, seconds=PATIENCE)
        finally:
            print(self.log(), file=sys.stderr)
        result = pickle.loads((self.folder / "result").read_bytes())
        assert not isinstance(result, str), result
        return result


@pytest.fixture
def start(server, local, tmp_path):
    """Runs a function of trainers.py."""
    numbers = itertools.count()

    def start(script, environment=None, **options):
        folder = tmp_path / str(next(numbers))
        folder.mkdir()
        server.pipe.send((script, options, {**os.environ, **(environment or {})}, folder))
        return Script(server.receive(), folder)

    yield start
    server.pipe.send(None)
    server.receive()


def pair(**settings):
    places = addresses(2)
    return [
        {"name": name, "listen": place, "peers": ",".join(places), "min_peers": 2, **settings}
        for name, place in zip("ab", places, strict=True)
    ]


def run_pair(start, fit, first, second=None, **options):
    own = zip(pair(max_local_steps=1), (first, first if second is None else second), strict=True)
    scripts = [start(fit, settings=settings, **{**options, **more}) for settings, more in own]
    return [script.result() for script in scripts]


def assert_one_model(results):
    for result in results:
        assert result["error"] is None
        assert result["participants"] == ["a", "b"]
        assert result["weights"] == result["last_save"] == results[0]["weights"]
        assert result["trainer_step"] == result["step"]


def assert_rates_follow(result, every=1):
    expected = [RATE / (1 + step // every / 10) for step, _ in result["rates"]]
    assert expected and [rate for _, rate in result["rates"]] == pytest.approx(expected)


@both
def test_peers_with_one_seed_take_different_batches_and_save_one_model(start, fit):
    results = run_pair(start, fit, {}, steps=33, accumulate=2, bf16=True, save_every=10)
    assert_one_model(results)
    assert results[0]["batches"][:5] != results[1]["batches"][:5]
    for result in results:
        assert result["step"] == max(result["saves"]) == 33
        assert_rates_follow(result)
    losses = max((result["losses"] for result in results), key=len)
    assert sum(losses[-10:]) < sum(losses[:10]) / 2


@both
@pytest.mark.parametrize("order", ["shuffled", "sequential", "stream"])
def test_a_restart_takes_other_batches(start, fit, order):
    # A sequential loader has only 40 places to start from, so some runs may share one.
    runs = (start(fit, steps=EPOCH, order=order).result() for _ in range(6))
    first = next(runs)
    assert sorted(itertools.chain(*first["batches"])) == list(range(40))
    assert any(run["batches"][:3] != first["batches"][:3] for run in runs)
    if order == "sequential" and fit == "fit_lightning":
        assert first["order_after"] == list(range(0, 40, 4))


@both
def test_a_late_joiner_counts_the_runs_steps(start, fit, tmp_path):
    first, second = pair(min_peers=1, max_local_steps=1)
    early = start(fit, steps=60, settings={**first, "peers": []}, events={40: "await_company"}, pause=0.02)
    eventually((tmp_path / "mark").exists)
    late = start(fit, steps=60, settings=second).result()
    assert_one_model([early.result(), late])
    assert late["step"] == 60 and late["rates"][0][0] >= 39
    assert_rates_follow(late)


@both
def test_epochs_are_the_runs_so_a_fast_peer_makes_more_passes(start, fit):
    options = {"interval": "epoch"} if fit == "fit_lightning" else {"logging_steps": 5}
    fast, slow = run_pair(
        start, fit, {"events": {35: "mark"}}, {"events": {2: "await_mark"}}, epochs=3, **options
    )
    assert_one_model([fast, slow])
    assert len(fast["batches"]) >= 35 > 30 > len(slow["batches"])
    for result in (fast, slow):
        assert (result["step"], result["epoch"]) == (30, 3)
        assert_rates_follow(result, every=EPOCH if fit == "fit_lightning" else 1)
        if fit == "fit_lightning":
            assert result["limits"][0] == 3 and result["judged"][-1] == result["weights"]
        else:
            logged = [entry["loss"] for entry in result["history"] if "loss" in entry]
            assert (
                min(result["losses"]) * 0.999 <= min(logged) <= max(logged) <= max(result["losses"]) * 1.001
            )


@both
def test_one_peers_stop_ends_the_run(start, fit):
    results = run_pair(start, fit, {"events": {13: "ask_to_stop"}}, {}, steps=100_000, pause=0.005)
    assert_one_model(results)
    assert len(results[0]["batches"]) == 13


@both
def test_early_stopping_ends_the_run(start, fit):
    results = run_pair(start, fit, {}, epochs=10_000, early_stopping=True, pause=0.005)
    assert_one_model(results)
    assert max(len(result["judged"]) for result in results) in (2, 3)


def test_transformers_peers_load_one_best_model(start):
    options = {"steps": 25, "save_every": 10, "eval_strategy": "steps", "eval_steps": 10}
    results = run_pair(
        start, "fit_transformers", {"held_out": 10}, {"pause": 0.01}, load_best_model_at_end=True, **options
    )
    for result in results:
        scores = [(entry["step"], entry["eval_loss"]) for entry in result["history"] if "eval_loss" in entry]
        assert scores == [(10, 6), (20, 7), (25, 8)]  # the mean of 1, 2, 3 and 11, 12, 13
        assert result["judged"] == results[0]["judged"]
        assert result["weights"] == result["judged"][0] != result["last_save"] == results[0]["last_save"]


@both
def test_resuming_from_the_trainers_checkpoint_resumes_the_run(start, fit):
    crashed = start(fit, steps=40, save_every=15, events={20: "crash"}).result()
    assert list(crashed["saves"]) == [15]
    options = {"resume": crashed["saves"][15]}
    resumed, other = run_pair(start, fit, options, steps=40, save_every=15)
    assert_one_model([resumed, other])
    assert resumed["batches"][:5] != other["batches"][:5]
    resumed, fresh = run_pair(start, fit, options, {}, steps=40, save_every=15)
    assert_one_model([resumed, fresh])
    for result in (resumed, other, fresh):
        assert result["rates"][0][0] >= 15 and result["step"] == 40
        assert_rates_follow(result)


@both
@pytest.mark.parametrize("event", ["crash", "terminate", "interrupt"])
def test_a_failure_leaves_and_the_state_folder_resumes(start, fit, event, tmp_path):
    settings = {"state_dir": tmp_path / "state"}
    failed = start(fit, steps=30, settings=settings, events={12: event}).result()
    interrupted = "SystemExit(1)" if fit == "fit_lightning" else "KeyboardInterrupt()"
    errors = {"crash": "ZeroDivisionError()", "terminate": "SystemExit(143)", "interrupt": interrupted}
    assert (failed["error"], failed["participants"]) == (errors[event], [])
    assert failed["step"] in (11, 12) and (tmp_path / "state/checkpoint.safetensors").exists()
    if event == "terminate":
        resumed = start(fit, steps=30, settings=settings).result()
        assert len(resumed["batches"]) == 30 - failed["step"]
        assert_rates_follow(resumed)
        finished = start(fit, steps=30, settings=settings).result()
        assert (finished["error"], finished["batches"], finished["trainer_step"]) == (None, [], 30)
        assert finished["weights"] == finished["last_save"] == resumed["weights"]


@both
def test_sigterm_ends_a_wait_for_peers(start, fit):
    waiting = start(fit, steps=30, settings={"min_peers": 2})
    eventually(lambda: "waiting for" in waiting.log())
    os.kill(waiting.pid, signal.SIGTERM)
    assert waiting.result()["error"] == "SystemExit(143)"


@both
def test_fitting_twice(start, fit):
    results = run_pair(start, fit, {}, steps=10, again=25)
    assert_one_model(results)
    assert results[0]["step"] == 25


@both
def test_a_lockstep_algorithm_and_a_shorter_length_from_the_settings(start, fit):
    scripts = [start(fit, steps=100, settings=each) for each in pair(algorithm="tracking", steps=12)]
    results = [script.result() for script in scripts]
    assert_one_model(results)
    assert [len(result["batches"]) for result in results] == [12, 12]


@both
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface to gloo")
def test_two_ranks_under_ddp_are_one_peer(start, fit):
    site, other = pair(max_local_steps=1)
    scripts = [
        start("as_rank", fit=fit, rank=rank, steps=14, settings=site, events={6: "mark"}) for rank in (0, 1)
    ]
    scripts.append(start(fit, steps=14, settings=other, events={2: "await_mark"}))
    first, second, single = (script.result() for script in scripts)
    assert_one_model([first, single])
    assert (second["error"], second["weights"], second["trainer_step"]) == (None, first["weights"], 14)
    assert sorted(itertools.chain(*first["batches"][:5], *second["batches"][:5])) == list(range(40))
    assert_rates_follow(second)


def test_a_step_that_the_scaler_skips_is_not_counted(start):
    result = start("fit_transformers", steps=8, overflow=True, optim="adamw_torch").result()
    assert (result["error"], len(result["batches"]), result["trainer_step"]) == (None, 9, 8)
    assert_rates_follow(result)


def test_lightning_under_its_other_name_with_manual_optimization(start):
    options = {"steps": 15, "min_steps": 50, "manual": True}
    results = run_pair(start, "fit_lightning", {"package": "pytorch_lightning"}, {}, **options)
    assert_one_model(results)
    assert results[0]["step"] == 15 and results[0]["limits"][1] == 50
    assert_rates_follow(results[0])


def test_lightning_resumes_a_fast_peer_that_had_made_all_its_passes(start):
    events = {25: "mark", 26: "crash"}
    fast, _ = run_pair(start, "fit_lightning", {"events": events}, {"events": {2: "await_mark"}}, epochs=2)
    step = max(fast["saves"])
    resumed = start("fit_lightning", epochs=2, resume=fast["saves"][step]).result()
    assert step < 20 and len(resumed["batches"]) == 20 - step


def test_lightning_out_of_time_leaves_without_ending_the_run(start):
    timed, other = run_pair(start, "fit_lightning", {"max_time": {"microseconds": 1}}, {}, steps=20)
    assert (timed["error"], timed["participants"]) == (None, [])
    assert (other["step"], other["participants"]) == (20, ["b"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"optimizers": 2, "manual": True}, "needs one optimizer"),
        ({"order": "stream", "interval": "epoch"}, "give PeerCallback scheduler_every"),
    ],
)
def test_lightning_refusals(start, options, cause):
    error = start("fit_lightning", steps=5, **options).result()["error"]
    assert error.startswith("UsageError") and cause in error


def test_the_trainers_step_halts_on_multiples():
    assert next_step(98, 99, [100, 0]) == 99
    assert next_step(99, 103, [100]) == 100
    assert next_step(100, 104, [100]) == 104
    assert next_step(99, 350, [100, 40]) == 300
    assert next_step(99, 350, [100], every_multiple=True) == 100


def run_example(start, name, *arguments, state=None):
    """Its last lines on two peers, which must agree."""
    scripts = []
    for settings in pair():
        settings["state_dir"] = state / settings["name"] if state else ""
        environment = {f"PEER_{key.upper()}": str(value) for key, value in settings.items()}
        scripts.append(start("example", environment, name=name, arguments=arguments))
    first, second = (script.result() for script in scripts)
    assert first[-1].startswith("digest") and first[-1] == second[-1]
    assert all(" with a, b" in script.log().partition("finished at step")[2] for script in scripts)
    return float(first[-2].partition("loss ")[2].split()[0].rstrip(","))


@pytest.mark.parametrize(
    ("call", "loss"),
    [(["loop.py"], 0.5), (["lightning_sines.py"], 1.0), (["transformers_gpt.py", "--steps", 40], 3.5)],
    ids=["loop", "lightning", "transformers"],
)
def test_an_example_learns_on_two_peers(start, call, loss):
    assert run_example(start, *call) < loss  # they start at 3.5, 3.5 and 5.5


@pytest.fixture
def distilgpt2(start):
    if reasons := start("fetch_base").result():
        pytest.skip(f"distilgpt2 cannot be had: {reasons[0]}")


def test_exported_distilgpt2_loads_in_transformers_and_has_learned(start, distilgpt2, tmp_path):
    sizes = ["--steps", 24, "--batch", 1, "--length", 32, "--held-out", 12]
    reported = run_example(start, "lora.py", *sizes, state=tmp_path)
    before, after = start("export_and_judge", state_dir=tmp_path / "a", length=32, held_out=12).result()
    print(f"distilgpt2's held-out loss: {before:.3f} before, {after:.3f} exported")
    assert after < before - 0.1
    # The Trainer may divide by all 32 labels, of which 31 are predicted.
    assert reported in (pytest.approx(after, abs=0.001), pytest.approx(after * 31 / 32, abs=0.001))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_with_lora_traffic_and_memory_follow_the_adapter(start, distilgpt2):
    steps, costs = 8, []
    for base, rank in (("small", 8), ("distilgpt2", 8), ("distilgpt2", 256)):
        scripts = [start("lora_cost", base=base, rank=rank, steps=steps, settings=each) for each in pair()]
        results = [script.result() for script in scripts]
        assert all(result["participants"] == ["a", "b"] for result in results)
        cost = {name: max(each[name] for each in results) for name in ("base", "adapter", "sent", "memory")}
        print(", ".join(f"{name} {byte_size(size)}" for name, size in cost.items()))
        assert cost["adapter"] < cost["sent"] < (2 * steps + 6) * cost["adapter"]
        costs.append(cost)
    small, usual, wide = costs
    assert usual["base"] > 5 * small["base"] and usual["adapter"] == small["adapter"]
    assert usual["memory"] - small["memory"] < (usual["base"] - small["base"]) / 10
    assert wide["sent"] > 2 * usual["sent"] and wide["memory"] > 2 * usual["memory"]
