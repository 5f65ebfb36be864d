import itertools
import re
import time

import fit
import numpy as np
import processes
import pytest
import torch
from benchmarking.cells import read_cells

from torchkernels.command.config import TERRAIN, read_config
from torchkernels.command.model import Model, make_kernel

SMALL = """
[data]
source = "synthetic"
train_points = {}
test_points = 200
[training]
steps = {}
checkpoint_seconds = 0
"""
SCRIPT = processes.ROOT / "scripts/fit.py"


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("[training]\nstpes = 3", r"unknown key training\.stpes\. Did you mean steps"),
        ("[trainig]\nsteps = 3", "Did you mean training"),
        ("[training]\nsteps = -1", r"training\.steps"),
        ("[training\n", "Cannot read"),
        ("seed = 1\ndtype =\u00a0'float64'", r"line 2.*dtype =\\xa0"),
        ('[data]\nsource = "Terrain"', 'must be "terrain"'),
        ('[kernel]\nname = "MaternKernal"', "Unknown kernel 'MaternKernal'. Did you mean MaternKernel"),
        ("[kernel]\noptions = { mu = 2 }", "unexpected keyword argument 'mu'"),
        ("[kernel]\noptions = { batch_shape = [2] }", "fits one model"),
        ('[kernel]\nname = "FormulaKernel"', "built in Python"),
        ('[kernel]\nname = "SigmoidKernel"', "not positive definite"),
        ('[data]\nsource = "missing.csv"', r"missing\.csv"),
        ("[data]\ntrain_points = 200000", "138,632 rows"),
    ],
)
def test_bad_configs_say_why(config, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        fit.main([str(write(tmp_path, "job.toml", config))])
    assert not (tmp_path / "runs").exists()


def test_shipped_configs_are_valid():
    for path in (processes.ROOT / "configs").glob("*.toml"):
        assert read_cells(path) if path.name.startswith("benchmark") else make_kernel(read_config(path).kernel, 2)
    assert read_config(processes.ROOT / "configs/terrain.toml").as_stored() == TERRAIN.as_stored()


def test_a_users_table_is_fitted_and_the_saved_model_predicts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"site {i};{a:.4f};{100 + 20 * (a / 2).sin():.4f}\n" for i, a in enumerate(10 * torch.rand(200)))
    write(tmp_path, "table.csv", "name;depth;cost $_$\n" + rows)
    fit.main([str(write(tmp_path, "job.toml", '[data]\nsource = "table.csv"\ninputs = ["depth"]'))])
    assert float(re.search(r"RMSE: (\S+)", capsys.readouterr().out)[1]) < 0.2
    assert (tmp_path / "runs/job/fit.png").read_bytes().startswith(b"\x89PNG")
    assert fit.predict_saved(tmp_path / "runs/job/model.pt", torch.tensor([[torch.pi]]))[0].item() == pytest.approx(
        120, abs=0.2
    )


def test_a_killed_run_keeps_the_earlier_model_and_resumes_to_the_same_result(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config, folder = write(tmp_path, "job.toml", SMALL.format(1600, 8)), tmp_path / "runs/job"
    fit.main([str(config)])
    earlier, expected = (folder / "model.pt").read_bytes(), torch.load(folder / "model.pt")["state_dict"]
    process = processes.start(SCRIPT, config, cwd=tmp_path)
    while not (folder / "checkpoint.pt").exists() and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    process.communicate()
    assert (folder / "model.pt").read_bytes() == earlier
    fit.main([str(config)])
    assert "Resuming from step" in capsys.readouterr().out
    torch.testing.assert_close(torch.load(folder / "model.pt")["state_dict"], expected, rtol=0, atol=0)


def interrupt_at(count, monkeypatch):
    """Makes Ctrl-C arrive in the evaluation after `count` more."""
    forward, calls = Model.forward, itertools.count()

    def interrupted(self, x):
        if next(calls) == count:
            raise KeyboardInterrupt
        return forward(self, x)

    monkeypatch.setattr(Model, "forward", interrupted)


def test_adam_resumes_to_the_same_bits_though_its_steps_share_a_plan(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("torchkernels.command.training.POINTS_PER_SECOND", 3.5 * 3100 / 1e-9)
    text = SMALL.format(3100, 6).replace("seconds = 0", "seconds = 1e-9\nsubset_points = 300\nsubset_steps = 1")
    job = [str(write(tmp_path, "job.toml", text)), "--output", str(tmp_path)]
    fit.main(job)
    expected = torch.load(tmp_path / "model.pt")["state_dict"]
    interrupt_at(5, monkeypatch)
    with pytest.raises(SystemExit, match="Interrupted"):
        fit.main(job)
    fit.main(job)
    assert "Resuming from step 3." in capsys.readouterr().out
    torch.testing.assert_close(torch.load(tmp_path / "model.pt")["state_dict"], expected, rtol=0, atol=0)


def test_an_interrupted_fit_resumes_from_its_best_parameters(tmp_path, monkeypatch, capsys):
    text = '[data]\nsource = "synthetic"\ntrain_points = 300\ntest_points = 50\n'
    job = [str(write(tmp_path, "job.toml", text)), "--output", str(tmp_path)]
    adam = [str(write(tmp_path, "adam.toml", text + "[training]\nsteps = 1")), "--output", str(tmp_path)]
    interrupt_at(3, monkeypatch)
    with pytest.raises(SystemExit, match="Interrupted"):
        fit.main(job)
    with pytest.raises(SystemExit, match="other data or settings"):
        fit.main(adam)
    fit.main(job)
    fit.main(job)
    output = capsys.readouterr().out
    resumed, whole = np.array(re.findall(r"Converged in (\d+) evaluations, at a loss of (\S+)", output), float)
    assert output.count("Resuming") == 1
    assert resumed[0] < whole[0]
    assert resumed[1] == pytest.approx(whole[1], abs=0.002)


@pytest.mark.parametrize(
    ("keys", "steps"),
    [("", 0), ("initial_noise = 0.2", 0), ("steps = 3", 3), ("learning_rate = 0.1", 50), ("subset_steps = 2", 52)],
)
def test_any_of_adams_keys_gets_adam(keys, steps, tmp_path, monkeypatch):
    taken = []
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: taken.append(self))
    text = f'[data]\nsource = "synthetic"\ntrain_points = 30\ntest_points = 5\n[training]\n{keys}'
    fit.main([str(write(tmp_path, "job.toml", text)), "--output", str(tmp_path)])
    assert len(taken) == steps


def test_a_checkpoint_from_another_run_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/job").mkdir(parents=True)
    torch.save({"identity": "other"}, tmp_path / "runs/job/checkpoint.pt")
    with pytest.raises(SystemExit, match="other data or settings"):
        fit.main([str(write(tmp_path, "job.toml", SMALL.format(50, 1)))])
    assert torch.load(tmp_path / "runs/job/checkpoint.pt") == {"identity": "other"}


@pytest.mark.parametrize("steps", ["steps = 3", ""], ids=["adam", "fit"])
def test_torchrun(steps, tmp_path):
    config = write(tmp_path, "job.toml", 'device = "cpu"\n' + SMALL.format(3100, 3).replace("steps = 3", steps))
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output = processes.finish(processes.start(*launcher, SCRIPT, config, cwd=tmp_path))
    assert output.count("Held-out RMSE") == 1
    assert sorted(path.name for path in (tmp_path / "runs/job").iterdir()) == ["fit.png", "model.pt"]
